#include "server/app/server.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "proto/version.h"
#include "server/engine/model_check.h"
#include "server/rpc/certificates.h"

namespace stillvox {
namespace {

absl::StatusOr<Certificates> CertificatesOf(const Settings& settings) {
  return ReadCertificates(settings.tls_cert, settings.tls_key, settings.tls_client_ca);
}

void LogModels(std::string_view event, const std::vector<ModelStore::ModelPtr>& models) {
  for (const auto& model : models) {
    Log(LogLevel::kInfo, event,
        {{"model", model->info().name}, {"model_version", int64_t{model->info().version}}});
  }
}

}  // namespace

Server::Server(const Settings& settings, const Clock& clock)
    : settings_(settings),
      address_(settings.listen),
      metrics_address_(settings.metrics_listen),
      metrics_(Metrics::Create(Version(), [this] { return state(); })),
      tokens_(settings.token_file),
      memory_(settings.memory_budget, clock),
      models_(settings.models, settings.default_model),
      engine_(settings.engine, clock, *this),
      calls_({engine_, memory_, models_, *this, clock, NewRpcExecutor(), settings.stall},
             settings.max_calls) {}

absl::StatusOr<std::unique_ptr<Server>> Server::Listen(const Settings& settings,
                                                       const Clock& clock) {
  std::unique_ptr<Server> server(new Server(settings, clock));
  ABSL_RETURN_IF_ERROR(server->tokens_.Reload());
  RpcServer::Options options{.address = settings.listen.ToString(),
                             .max_connection_age = settings.max_connection_age};
  if (!settings.tls_cert.empty()) {
    ABSL_ASSIGN_OR_RETURN(options.certificates, CertificatesOf(settings));
  }
  ABSL_ASSIGN_OR_RETURN(
      server->rpc_, RpcServer::Listen(options, server->calls_, server->models_, server->tokens_));
  server->address_.port = server->rpc_->port();
  if (std::optional<Address>& address = server->metrics_address_) {
    ABSL_ASSIGN_OR_RETURN(address->port, server->metrics_->Listen(address->ToString()));
  }
  return server;
}

Server::~Server() { Close(); }

absl::Status Server::Load(Runtime& runtime, Runtime* reference) {
  runtime_ = &runtime;
  reference_ = reference;
  ABSL_RETURN_IF_ERROR(engine_.Start(runtime));
  const ModelStore::Changes changes = RefreshModels(true);
  if (!changes.errors.empty()) return changes.errors.front();
  if (settings_.default_model != Settings().default_model) {
    ABSL_RETURN_IF_ERROR(models_.Find(settings_.default_model, 0).status()).SetPrepend()
        << "--default-model is wrong: ";
  }
  calls_.Serve();
  PublishReadiness();
  return absl::OkStatus();
}

ModelStore::Changes Server::RefreshModels(bool retry) {
  ModelStore::Changes changes = models_.Refresh(
      [this](const std::filesystem::path& folder) {
        return LoadCheckedModel(folder, *runtime_, reference_, engine_);
      },
      retry);
  LogModels("model_dropped", changes.dropped);
  LogModels("model_loaded", changes.loaded);
  model_load_failures_ += std::ssize(changes.errors);
  return changes;
}

absl::Status Server::ReloadCertificates() {
  if (settings_.tls_cert.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const Certificates certificates, CertificatesOf(settings_));
  const std::lock_guard lock(rpc_mutex_);
  return rpc_ == nullptr ? absl::OkStatus() : rpc_->SetCertificates(certificates);
}

void Server::Reload(bool retry) {
  absl::Status secrets = tokens_.Reload();
  secrets.Update(ReloadCertificates());
  std::vector<absl::Status> errors = RefreshModels(retry).errors;
  const bool is_new = secrets != std::exchange(last_secrets_status_, secrets);
  if (!secrets.ok() && (is_new || retry)) errors.push_back(secrets);
  for (const absl::Status& error : errors) {
    Log(LogLevel::kError, "reload_failed", {{"message", std::string(error.message())}});
  }
}

absl::Status Server::Tick() {
  calls_.CheckStalls();
  memory_.Trim();
  absl::Status health = engine_.CheckHealth();
  if (!health.ok()) Drain();
  return health;
}

void Server::Drain() {
  calls_.Drain();
  PublishReadiness();
}

void Server::PublishReadiness() {
  const std::lock_guard lock(rpc_mutex_);
  if (rpc_ != nullptr) rpc_->SetReady(calls_.phase() == CallRegistry::Phase::kServing);
}

void Server::Close() {
  Drain();
  calls_.FailAll(absl::UnavailableError("the server stopped before the job ended; try again"));
  metrics_->StopListening();
  const std::lock_guard lock(rpc_mutex_);
  rpc_.reset();
}

ServerState Server::state() const {
  ServerState state{.ready = calls_.phase() == CallRegistry::Phase::kServing,
                    .open_calls = calls_.open_calls(),
                    .backlog = engine_.Backlog(),
                    .engine = engine_.stats(),
                    .memory = memory_.stats(),
                    .model_load_failures = model_load_failures_};
  for (const auto& model : models_.List()) state.models.push_back(model->info());
  return state;
}

void Server::OnCall(const CallReport& report) {
  metrics_->OnCall(report);
  LogCall(report);
}

void Server::OnBatch(const BatchReport& report) { metrics_->OnBatch(report); }

}  // namespace stillvox
