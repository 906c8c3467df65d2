#ifndef STILLVOX_CLIENT_NODE_DELIVERY_H_
#define STILLVOX_CLIENT_NODE_DELIVERY_H_

#include <stop_token>

#include "client/node/node.h"

namespace stillvox::client::node {

// Has a child send each parcel of the outbox to the destination, until `stop`.
void DeliverParcels(Node& node, const std::stop_token& stop);

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_DELIVERY_H_
