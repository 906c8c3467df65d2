#ifndef STILLVOX_CLIENT_NODE_DENOISING_H_
#define STILLVOX_CLIENT_NODE_DENOISING_H_

#include <stop_token>

#include "client/node/node.h"

namespace stillvox::client::node {

// Has a child denoise each batch that falls due, and moves the results to the outbox, until `stop`.
void DenoiseBatches(Node& node, const std::stop_token& stop);

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_DENOISING_H_
