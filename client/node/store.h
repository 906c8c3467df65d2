// A receiving child's handling of one C-STORE request.
#ifndef STILLVOX_CLIENT_NODE_STORE_H_
#define STILLVOX_CLIENT_NODE_STORE_H_

#include <cstdint>
#include <optional>

#include "client/node/child.h"
#include "client/node/messages.h"
#include "client/node/settings.h"
#include "dcmtk/dcmnet/dimse.h"

namespace stillvox::client::node {

struct StoreStatus {
  uint16_t code = STATUS_Success;
  const char* comment = nullptr;
};

// Tells the node, and waits for its answer.
Grant Ask(const Channel& node, const Report& report);

// Reads the request's data set, and has the node keep it or drop it. Success for an instance that
// is taken means that it is on the disk. Nothing if the association broke.
std::optional<StoreStatus> Store(const Settings& settings, const Channel& node,
                                 T_ASC_Association* association,
                                 T_ASC_PresentationContextID context_id,
                                 const T_DIMSE_C_StoreRQ& request);

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_STORE_H_
