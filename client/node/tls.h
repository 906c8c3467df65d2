#ifndef STILLVOX_CLIENT_NODE_TLS_H_
#define STILLVOX_CLIENT_NODE_TLS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "client/node/settings.h"
#include "dcmtk/dcmtls/tlslayer.h"

namespace stillvox::client::node {

// DICOM's BCP 195 RFC 8996 profile: TLS 1.2 or later. Each is null if that end is plain TCP.
// Every child reads the files anew, so they can be replaced while the node runs.
absl::StatusOr<std::unique_ptr<DcmTLSTransportLayer>> ListeningTls(const Settings& settings);
absl::StatusOr<std::unique_ptr<DcmTLSTransportLayer>> ForwardingTls(const Settings& settings);

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_TLS_H_
