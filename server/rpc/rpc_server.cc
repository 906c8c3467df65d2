#include "server/rpc/rpc_server.h"

#include <chrono>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "grpc/event_engine/event_engine.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "health.pb.h"
#include "server/rpc/peer_socket.h"
#include "server/rpc/wire.h"
#include "stillvox/v1/denoise.grpc.pb.h"

namespace stillvox {
namespace {

namespace tls = grpc::experimental;
using std::chrono::system_clock;

constexpr auto kShutdownGrace = std::chrono::seconds(2);

int Milliseconds(Seconds time) { return static_cast<int>(std::ceil(time.count() * 1000)); }

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

// Joins one stream to its Call. It deletes itself.
class Reactor final : public grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>,
                      private Transport {
 public:
  Reactor(grpc::CallbackServerContext& context, CallRegistry& calls,
          const absl::Status& authentication)
      : context_(context) {
    calls.Open(*this, context.peer(), authentication, call_);
  }

  // For a stripe.
  Reactor(grpc::CallbackServerContext& context, CallRegistry& calls,
          const absl::Status& authentication, const std::string& stripe_key)
      : context_(context) {
    absl::Status status = authentication;
    if (status.ok()) status = calls.Join(*this, stripe_key, call_, stream_);
    if (status.ok()) return;
    call_.reset();
    Finish(ToGrpc(status));
  }

 private:
  void Read() override { StartRead(&request_); }

  void Write(Response response) override {
    grpc::Slice slices[2] = {grpc::Slice(EncodeResponse(response))};
    auto* chunk = std::get_if<OutputChunk>(&response);
    if (chunk != nullptr) {
      slices[1] = grpc::Slice(chunk->data.release(), chunk->size,
                              [](void* data) { delete[] static_cast<std::byte*>(data); });
    }
    grpc::ByteBuffer(slices, chunk != nullptr ? 2 : 1).Swap(&response_);
    StartWrite(&response_);
  }

  bool CarriedWithin(Seconds time, bool outward) override {
    const std::optional<PeerSocket::Silence> silence = socket_.Measure(context_.peer());
    return silence && (outward ? silence->since_sent : silence->since_received) < time;
  }

  void Abort() override { context_.TryCancel(); }

  void Close(const Ending& ending) override {
    context_.AddTrailingMetadata("stillvox-request-id", ending.request_id);
    if (ending.retry_after) {
      context_.AddTrailingMetadata("grpc-retry-pushback-ms",
                                   absl::StrCat(Milliseconds(*ending.retry_after)));
    }
    Finish(ToGrpc(ending.status));
  }

  void OnReadDone(bool ok) override {
    std::vector<grpc::Slice> slices;
    if (!ok || !request_.Dump(&slices).ok()) {
      if (ok || context_.IsCancelled()) OnCancel();
      return call_->OnEndOfInput(stream_);
    }
    request_.Clear();
    std::vector<Bytes> pieces;
    pieces.reserve(slices.size());
    for (const grpc::Slice& slice : slices) {
      pieces.push_back(std::as_bytes(std::span(slice.begin(), slice.size())));
    }
    stream_ == 0 ? DeliverRequest(pieces, *call_) : DeliverStripeRequest(pieces, *call_, stream_);
  }

  void OnWriteDone(bool ok) override {
    response_.Clear();
    if (!ok) OnCancel();
    call_->OnWriteDone(stream_);
  }

  void OnCancel() override {
    if (call_ == nullptr) return;
    // The client's timer started first, so its cancellation can arrive just before our deadline.
    const bool late = system_clock::now() + std::chrono::milliseconds(20) >= context_.deadline();
    absl::Status status = absl::CancelledError("the call was cancelled or its connection closed");
    if (stream_ > 0)
      status = absl::CancelledError("a stripe was cancelled or its connection closed");
    call_->Fail(late ? absl::DeadlineExceededError("the call's deadline passed") : status, stream_);
  }

  void OnDone() override { delete this; }

  grpc::CallbackServerContext& context_;
  PeerSocket socket_;
  // Null for a stripe that was refused.
  std::shared_ptr<Call> call_;
  int stream_ = 0;
  grpc::ByteBuffer request_;
  grpc::ByteBuffer response_;
};

using RawService = v1::DenoiseService::WithRawCallbackMethod_Denoise<
    v1::DenoiseService::WithRawCallbackMethod_Stripe<
        v1::DenoiseService::WithRawCallbackMethod_ListModels<v1::DenoiseService::Service>>>;

std::optional<std::string> Metadata(const grpc::CallbackServerContext& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return std::nullopt;
  return std::string(found->second.data(), found->second.size());
}

class Service final : public RawService {
 public:
  Service(CallRegistry& calls, const ModelStore& models, const Tokens& tokens)
      : calls_(calls), models_(models), tokens_(tokens) {}

  using RawService::Denoise;
  using RawService::ListModels;
  using RawService::Stripe;

  Reactor* Denoise(grpc::CallbackServerContext* context) override {
    return new Reactor(*context, calls_, Authenticate(*context));
  }

  Reactor* Stripe(grpc::CallbackServerContext* context) override {
    return new Reactor(*context, calls_, Authenticate(*context),
                       Metadata(*context, "stillvox-stripe-key").value_or(""));
  }

  grpc::ServerUnaryReactor* ListModels(grpc::CallbackServerContext* context,
                                       const grpc::ByteBuffer* /*request*/,
                                       grpc::ByteBuffer* response) override {
    absl::Status status = Authenticate(*context);
    if (calls_.phase() == CallRegistry::Phase::kStarting) status.Update(StartingError());
    if (status.ok()) {
      const grpc::Slice list(EncodeModelList(models_));
      grpc::ByteBuffer(&list, 1).Swap(response);
    }
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(ToGrpc(status));
    return reactor;
  }

 private:
  absl::Status Authenticate(const grpc::CallbackServerContext& context) const {
    return tokens_.Check(Metadata(context, "authorization"));
  }

  CallRegistry& calls_;
  const ModelStore& models_;
  const Tokens& tokens_;
};

void SetChannelArguments(const RpcServer::Options& options, grpc::ServerBuilder& builder) {
  // Otherwise a second server would silently share the port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Clients ping every 30 s, also while a job only waits.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  // Finds a client that has vanished while its job waits.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60'000);
  // A ping waits behind the chunks before it, on a slow link for more than gRPC's one minute.
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", 300'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (options.max_connection_age > Seconds::zero()) {
    // The grace is left unlimited, so that no job is cut off.
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                               Milliseconds(options.max_connection_age));
  }
}

class GrpcServer final : public RpcServer {
 public:
  GrpcServer(CallRegistry& calls, const ModelStore& models, const Tokens& tokens)
      : service_(calls, models, tokens) {}

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    server_->GetHealthCheckService()->Shutdown();
    server_->Shutdown(system_clock::now() + kShutdownGrace);
  }

  absl::Status Start(const Options& options) {
    grpc::EnableDefaultHealthCheckService(true);
    google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    ABSL_ASSIGN_OR_RETURN(auto credentials, Credentials(options));
    grpc::ServerBuilder builder;
    builder.AddListeningPort(options.address, std::move(credentials), &port_);
    builder.RegisterService(&service_);
    SetChannelArguments(options, builder);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(
          absl::StrCat("cannot listen on ", options.address,
                       ": the port is taken or the address is not this host's; change --listen"));
    }
    SetReady(false);
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  void SetReady(bool ready) override {
    server_->GetHealthCheckService()->SetServingStatus(v1::DenoiseService::service_full_name(),
                                                       ready);
  }

  absl::Status SetCertificates(const Certificates& next) override {
    if (next.client_authorities != certificates_.client_authorities) {
      ABSL_RETURN_IF_ERROR(provider_->UpdateRoot(next.client_authorities));
    }
    if (next.identity != certificates_.identity ||
        next.client_authorities != certificates_.client_authorities) {
      std::vector<tls::IdentityKeyOrSignerCertPair> identities = {
          {next.identity.key, next.identity.chain}};
      ABSL_RETURN_IF_ERROR(provider_->UpdateIdentityKeyCertPair(std::move(identities)));
    }
    certificates_ = next;
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Credentials(const Options& options) {
    if (!options.certificates) return grpc::InsecureServerCredentials();
    provider_ = std::make_shared<tls::InMemoryCertificateProvider>();
    ABSL_RETURN_IF_ERROR(SetCertificates(*options.certificates));
    ABSL_ASSIGN_OR_RETURN(auto settings, tls::TlsServerCredentialsOptions::Create(provider_));
    if (!certificates_.client_authorities.empty()) {
      settings.set_root_certificate_provider(provider_);
      settings.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
    }
    return tls::TlsServerCredentials(settings);
  }

  Certificates certificates_;
  std::shared_ptr<tls::InMemoryCertificateProvider> provider_;
  Service service_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

Executor NewRpcExecutor() {
  return [engine = grpc_event_engine::experimental::GetDefaultEventEngine()](
             std::function<void()> function) { engine->Run(std::move(function)); };
}

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Listen(const Options& options, Core& core,
                                                             const Tokens& tokens) {
  auto server = std::make_unique<GrpcServer>(core.calls(), core.models(), tokens);
  ABSL_RETURN_IF_ERROR(server->Start(options));
  return server;
}

}  // namespace stillvox
