#include "client/library/endpoint.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <array>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "client/library/credentials.h"
#include "client/library/errors.h"
#include "client/library/socket_call.h"
#include "client/library/validate.h"

namespace stillvox::client {
namespace {

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials(const TlsOptions& tls) {
  if (!UsesTls(tls)) return grpc::InsecureChannelCredentials();
  ABSL_ASSIGN_OR_RETURN(const TlsFiles files, ReadTlsFiles(tls));
  return grpc::SslCredentials({files.authorities, files.key, files.chain});
}

absl::StatusOr<UnixAddress> SocketOf(std::string_view address) {
  return UnixAddress::Parse(address.substr(kSharedMemoryScheme.size()));
}

grpc::ChannelArguments Arguments(const std::string& address, const Options& options) {
  grpc::ChannelArguments arguments;
  arguments.SetLoadBalancingPolicyName("round_robin");
  // gRPC's own retry gives up after 256 KiB, so whole jobs are retried instead.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  // A ping waits behind the chunks before it, on a slow link for more than gRPC's one minute.
  arguments.SetInt("grpc.http2.ping_timeout_ms", 300'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // A restarted server must be found again within RetryPolicy::unreachable_timeout.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // Despite its name, this is the time allowed for one try to connect.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5000);
  if (options.own_connection) arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  if (!options.tls.server_name.empty()) arguments.SetSslTargetNameOverride(options.tls.server_name);
  // gRPC would send even loopback traffic to the proxy that http_proxy names.
  if (IsLocal(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return arguments;
}

using Owner = std::shared_ptr<std::byte>;

grpc::Slice Lend(Owner memory, size_t size) {
  std::byte* data = memory.get();
  return {data, size, [](void* owner) { delete static_cast<Owner*>(owner); },
          new Owner(std::move(memory))};
}

// gRPC holds a slice until the socket has taken it, which on a stalled link is long after the call
// has ended. So it gets a copy, in memory that is still in the cache from the last one.
grpc::Slice Copy(std::span<const std::byte> bytes, BufferPool& pool) {
  constexpr size_t kWorthPooling = size_t{128} << 10;
  absl::StatusOr<Owner> memory = bytes.size() < kWorthPooling ? Owner() : pool.Take(bytes.size());
  if (!memory.ok() || !*memory) return {bytes.data(), bytes.size()};
  std::memcpy(memory->get(), bytes.data(), bytes.size());
  return Lend(*std::move(memory), bytes.size());
}

// Keeps one read and one write in flight. Each operation's tag is the address of its member.
class Stream {
 public:
  Stream(Conversation& conversation, BufferPool& pool) : conversation_(conversation), pool_(pool) {}
  ~Stream() {
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  // Whether destruction may have to wait for the socket.
  bool writing() const { return writing_; }

  Attempt Run(const std::shared_ptr<grpc::Channel>& channel, const std::string& method,
              const CallContext& call) {
    if (call.deadline != absl::InfiniteFuture()) {
      context_.set_deadline(absl::ToChronoTime(call.deadline));
    }
    if (!call.token.empty()) context_.AddMetadata("authorization", "Bearer " + call.token);
    const std::stop_callback on_stop(call.stop, [this] { context_.TryCancel(); });
    stream_ = grpc::GenericStub(channel).PrepareCall(&context_, method, &queue_);
    if (call.stripe_key.empty()) {
      // A corked start has no event of its own; the metadata leaves with the first message.
      context_.set_initial_metadata_corked(true);
      stream_->StartCall(nullptr);
      Write();
    } else {
      context_.AddMetadata("stillvox-stripe-key", call.stripe_key);
      writing_ = true;
      stream_->StartCall(&writing_);
    }
    stream_->Read(&incoming_, &incoming_);

    void* tag = nullptr;
    bool ok = false;
    while (!finished_ && queue_.Next(&tag, &ok)) {
      if (tag == &writing_) {
        writing_ = false;
        closed_ |= !ok;
      } else if (tag == &incoming_) {
        OnRead(ok);
      } else {
        finished_ = true;
      }
      Write();
    }
    if (writing_) {
      const auto soon = std::chrono::system_clock::now() + std::chrono::milliseconds(100);
      writing_ = queue_.AsyncNext(&tag, &ok, soon) != grpc::CompletionQueue::GOT_EVENT;
    }
    return Outcome();
  }

 private:
  void Write() {
    if (writing_ || closed_) return;
    const std::optional<OutgoingMessage> message = conversation_.Next();
    if (!message) return;
    writing_ = true;
    closed_ = message->last;
    if (!message->is_message) return stream_->WritesDone(&writing_);
    std::array<grpc::Slice, 2> slices = {grpc::Slice(message->head)};
    if (message->storage) {
      slices[1] = Lend(message->storage, message->tail.size());
    } else if (!message->tail.empty()) {
      slices[1] = Copy(message->tail, pool_);
    }
    grpc::WriteOptions options;
    if (message->last) options.set_last_message();
    stream_->Write(grpc::ByteBuffer(slices.data(), message->tail.empty() ? 1 : 2), options,
                   &writing_);
  }

  void OnRead(bool ok) {
    if (!ok) {
      closed_ = true;
      stream_->Finish(&status_, &status_);
      return;
    }
    std::vector<grpc::Slice> slices;
    const bool readable = incoming_.Dump(&slices).ok();
    incoming_.Clear();
    // The next message arrives while this one is being copied.
    stream_->Read(&incoming_, &incoming_);
    if (!fault_.ok()) return;
    std::vector<std::string_view> pieces;
    pieces.reserve(slices.size());
    for (const grpc::Slice& slice : slices) {
      pieces.emplace_back(reinterpret_cast<const char*>(slice.begin()), slice.size());
    }
    fault_ = readable ? conversation_.Receive(pieces)
                      : absl::DataLossError("a message from the server is unreadable");
    if (!fault_.ok()) {
      closed_ = true;
      context_.TryCancel();
    }
  }

  Attempt Outcome() const {
    if (!fault_.ok()) return {fault_};
    Attempt attempt{{static_cast<absl::StatusCode>(status_.error_code()), status_.error_message()}};
    const auto& trailers = context_.GetServerTrailingMetadata();
    const auto hint = trailers.find("grpc-retry-pushback-ms");
    if (int64_t ms = 0; hint != trailers.end() &&
                        absl::SimpleAtoi({hint->second.data(), hint->second.size()}, &ms)) {
      attempt.pushback = absl::Milliseconds(ms);
    }
    return attempt;
  }

  Conversation& conversation_;
  BufferPool& pool_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  grpc::ByteBuffer incoming_;
  grpc::Status status_;
  absl::Status fault_;
  bool writing_ = false;
  bool closed_ = false;
  bool finished_ = false;
};

}  // namespace

// One for each stripe. Each is made when it is first needed, which with TLS takes a while.
class Endpoint::Channels {
 public:
  Channels(const std::string& address, const Options& options,
           std::shared_ptr<grpc::ChannelCredentials> credentials)
      : address_(address),
        arguments_(Arguments(address, options)),
        credentials_(std::move(credentials)),
        slots_(options.stripes) {}

  const std::shared_ptr<grpc::Channel>& Get(int connection) {
    Slot& slot = slots_[connection];
    std::call_once(slot.made, [&] {
      grpc::ChannelArguments arguments = arguments_;
      // Channels with equal arguments would share one connection.
      arguments.SetInt("stillvox.stripe", connection);
      slot.channel = grpc::CreateCustomChannel(address_, credentials_, arguments);
    });
    return slot.channel;
  }

 private:
  struct Slot {
    std::once_flag made;
    std::shared_ptr<grpc::Channel> channel;
  };

  const std::string address_;
  const grpc::ChannelArguments arguments_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  std::vector<Slot> slots_;
};

absl::StatusOr<Endpoint> Endpoint::Create(const std::string& address, const Options& options) {
  if (IsSharedMemory(address)) {
    ABSL_RETURN_IF_ERROR(About(address, SocketOf(address).status()));
    return Endpoint(address, nullptr);
  }
  ABSL_ASSIGN_OR_RETURN(auto credentials, Credentials(options.tls));
  return Endpoint(address, std::make_shared<Channels>(address, options, std::move(credentials)));
}

bool Endpoint::Unreachable() const {
  return !shares_memory() &&
         channels_->Get(0)->GetState(/*try_to_connect=*/true) == GRPC_CHANNEL_TRANSIENT_FAILURE;
}

Attempt Endpoint::Converse(const std::string& method, const CallContext& context,
                           Conversation& conversation, int connection) const {
  if (shares_memory()) return ConverseOnSocket(*SocketOf(address_), method, context, conversation);
  auto stream = std::make_unique<Stream>(conversation, *chunks_);
  Attempt attempt = stream->Run(channels_->Get(connection), method, context);
  // A write into a stalled link ends only with the connection; the caller must not wait for that.
  if (stream->writing()) std::thread([stream = std::move(stream)] {}).detach();
  if (absl::IsUnavailable(attempt.status) && !attempt.pushback && Unreachable()) {
    attempt.status =
        About("cannot reach the server (check the address and the TLS settings)", attempt.status);
  }
  return attempt;
}

}  // namespace stillvox::client
