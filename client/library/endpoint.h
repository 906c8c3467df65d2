#ifndef STILLVOX_CLIENT_LIBRARY_ENDPOINT_H_
#define STILLVOX_CLIENT_LIBRARY_ENDPOINT_H_

#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/library/buffer_pool.h"
#include "client/library/retry.h"
#include "stillvox/options.h"

namespace grpc {
class Channel;
}

namespace stillvox::client {

struct CallContext {
  absl::Time deadline = absl::InfiniteFuture();
  std::stop_token stop;
  std::string token;
};

// A message to send: `head`, then `tail`.
struct OutgoingMessage {
  std::string head;
  std::span<const std::byte> tail;
  bool last = false;
};

// A received message, in the pieces in which it came off the wire.
using IncomingMessage = std::span<const std::string_view>;

// One side of a call, as bytes. Both functions run on the calling thread.
class Conversation {
 public:
  virtual ~Conversation() = default;
  // The next message, or nothing if one must be received first. Not called after the last.
  virtual std::optional<OutgoingMessage> Next() = 0;
  // An error ends the call with that status.
  virtual absl::Status Receive(IncomingMessage message) = 0;
};

// One entry of Options::addresses: all that the library knows of gRPC. Thread-safe.
class Endpoint {
 public:
  static absl::StatusOr<Endpoint> Create(const std::string& address, const Options& options);

  const std::string& address() const { return address_; }
  // Whether the last try to connect failed.
  bool Unreachable() const;

  // Sends and receives at the same time until the server ends the call.
  Attempt Converse(const std::string& method, const CallContext& context,
                   Conversation& conversation) const;

 private:
  Endpoint(std::string address, std::shared_ptr<grpc::Channel> channel)
      : address_(std::move(address)), channel_(std::move(channel)) {}

  std::string address_;
  std::shared_ptr<grpc::Channel> channel_;
  std::shared_ptr<BufferPool> chunks_ = std::make_shared<BufferPool>(size_t{32} << 20);
};

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_LIBRARY_ENDPOINT_H_
