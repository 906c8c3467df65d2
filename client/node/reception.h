#ifndef STILLVOX_CLIENT_NODE_RECEPTION_H_
#define STILLVOX_CLIENT_NODE_RECEPTION_H_

#include <stop_token>

#include "client/mrd/socket.h"
#include "client/node/node.h"

namespace stillvox::client::node {

// Gives each connection a child, and puts what the children receive into the inbox. After `stop`,
// open associations may go on for the drain timeout.
void ServeCallers(Node& node, mrd::Listener listener, const std::stop_token& stop);

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_RECEPTION_H_
