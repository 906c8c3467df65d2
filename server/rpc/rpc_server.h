#ifndef STILLVOX_SERVER_RPC_RPC_SERVER_H_
#define STILLVOX_SERVER_RPC_RPC_SERVER_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/engine/core.h"
#include "server/rpc/certificates.h"
#include "server/rpc/tokens.h"
#include "server/schedule/time.h"

namespace stillvox {

// Runs functions on gRPC's threads.
Executor NewRpcExecutor();

// The core's adapter for gRPC: DenoiseService, health and reflection.
class RpcServer {
 public:
  struct Options {
    std::string address;
    // With none the server speaks plaintext.
    std::optional<Certificates> certificates;
    // Zero leaves connections open.
    Seconds max_connection_age{};
  };

  // The references outlive the server. It starts as not ready.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Listen(const Options& options, Core& core,
                                                           const Tokens& tokens);

  // Gives clients a moment to take what has been sent, then cancels what is still open.
  virtual ~RpcServer() = default;

  virtual int port() const = 0;
  // Sets the health of "stillvox.v1.DenoiseService".
  virtual void SetReady(bool ready) = 0;
  // For new connections, on a server that started with certificates.
  virtual absl::Status SetCertificates(const Certificates& certificates) = 0;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_RPC_RPC_SERVER_H_
