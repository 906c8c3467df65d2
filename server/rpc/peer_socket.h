#ifndef STILLVOX_SERVER_RPC_PEER_SOCKET_H_
#define STILLVOX_SERVER_RPC_PEER_SOCKET_H_

#include <optional>
#include <string_view>

#include "server/schedule/time.h"

namespace stillvox {

// The TCP socket of a gRPC peer. gRPC shows whole messages only, and the kernel can tell whether
// one is on its way. Not thread-safe.
class PeerSocket {
 public:
  struct Silence {
    Seconds since_received;
    Seconds since_sent;
  };

  // `peer` is as ServerContext::peer gives it, and the same each time. Nothing if it has no socket.
  std::optional<Silence> Measure(std::string_view peer);

 private:
  // Where it was last found. gRPC owns it, and may have closed it since.
  int descriptor_ = -1;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_RPC_PEER_SOCKET_H_
