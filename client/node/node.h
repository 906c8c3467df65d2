#ifndef STILLVOX_CLIENT_NODE_NODE_H_
#define STILLVOX_CLIENT_NODE_NODE_H_

#include <atomic>
#include <stop_token>

#include "client/node/child.h"
#include "client/node/inbox.h"
#include "client/node/metrics.h"
#include "client/node/outbox.h"
#include "client/node/settings.h"
#include "client/node/spool.h"

namespace stillvox::client::node {

// What the three stages share: reception, denoising and delivery.
struct Node {
  const Settings& settings;
  const CommandLine& command;
  Spool& spool;
  Inbox& inbox;
  Outbox& outbox;
  Metrics& metrics;
  std::atomic<int> open_associations = 0;
};

// Prints where it listens, and runs the stages until `stop`.
absl::Status RunNode(const Settings& settings, const CommandLine& command,
                     const std::stop_token& stop);

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_NODE_H_
