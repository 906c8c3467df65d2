// The three kinds of child. Each returns when its work is done or the node has gone.
#ifndef STILLVOX_CLIENT_NODE_CHILDREN_H_
#define STILLVOX_CLIENT_NODE_CHILDREN_H_

#include "absl/status/status.h"
#include "client/node/child.h"
#include "client/node/settings.h"

namespace stillvox::client::node {

// Serves the association on kConnectionFd.
absl::Status RunReceiver(const Settings& settings, const Channel& node);
// Denoises one batch.
absl::Status RunDenoiser(const Settings& settings, const Channel& node);
// Sends one parcel.
absl::Status RunSender(const Settings& settings, const Channel& node);

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_CHILDREN_H_
