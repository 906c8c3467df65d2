// The server's TLS files, checked before they serve. gRPC's own file watcher would take up a
// half-replaced pair, or a certificate that no client accepts, and then fail every handshake.
#ifndef STILLVOX_SERVER_RPC_CERTIFICATES_H_
#define STILLVOX_SERVER_RPC_CERTIFICATES_H_

#include <string>

#include "absl/status/statusor.h"

namespace stillvox {

// PEM text.
struct Identity {
  std::string chain;
  std::string key;

  friend bool operator==(const Identity&, const Identity&) = default;
};

struct Certificates {
  Identity identity;
  // PEM text. If not empty, clients must present a certificate from one of these authorities.
  std::string client_authorities;
};

// The pair must complete a handshake now, with a client that trusts its issuer. If it is to replace
// `running`, it must also keep one of that one's names, and any intermediate that it still needs.
absl::StatusOr<Identity> ReadIdentity(const std::string& chain_file, const std::string& key_file,
                                      const Identity* running = nullptr);

// At least one of them must be valid now. An empty `file` gives none.
absl::StatusOr<std::string> ReadClientAuthorities(const std::string& file);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_RPC_CERTIFICATES_H_
