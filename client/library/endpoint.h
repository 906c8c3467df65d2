#ifndef STILLVOX_CLIENT_LIBRARY_ENDPOINT_H_
#define STILLVOX_CLIENT_LIBRARY_ENDPOINT_H_

#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/library/buffer_pool.h"
#include "client/library/retry.h"
#include "stillvox/options.h"

namespace stillvox::client {

struct CallContext {
  absl::Time deadline = absl::InfiniteFuture();
  std::stop_token stop;
  std::string token;
  // For a Stripe call, in which the server speaks first.
  std::string stripe_key;
};

// A message to send: `head`, then `tail`.
struct OutgoingMessage {
  std::string head;
  std::span<const std::byte> tail;
  bool last = false;
  // If not, it is only the end of the client's side.
  bool is_message = true;
  // On the shared-memory socket, where there is no `tail`.
  std::vector<int> descriptors;
  // If set, `tail` is its first bytes, and is not copied.
  std::shared_ptr<std::byte> storage;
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
  // Whether it is a shared-memory socket.
  bool shares_memory() const { return channels_ == nullptr; }
  // Whether the last try to connect failed.
  bool Unreachable() const;
  // Memory for an OutgoingMessage.
  BufferPool& chunk_pool() const { return *chunks_; }

  // Sends and receives at the same time until the server ends the call. `connection` is less than
  // Options::stripes.
  Attempt Converse(const std::string& method, const CallContext& context,
                   Conversation& conversation, int connection = 0) const;

 private:
  class Channels;

  Endpoint(std::string address, std::shared_ptr<Channels> channels)
      : address_(std::move(address)), channels_(std::move(channels)) {}

  std::string address_;
  std::shared_ptr<Channels> channels_;
  std::shared_ptr<BufferPool> chunks_ = std::make_shared<BufferPool>(size_t{32} << 20);
};

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_LIBRARY_ENDPOINT_H_
