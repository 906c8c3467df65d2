#include "server/app/server.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "proto/version.h"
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
      core_({settings.models, settings.default_model, settings.engine, settings.memory_budget,
             settings.max_calls, settings.stall},
            clock, NewRpcExecutor(), *this) {}

absl::StatusOr<std::unique_ptr<Server>> Server::Listen(const Settings& settings,
                                                       const Clock& clock) {
  std::unique_ptr<Server> server(new Server(settings, clock));
  ABSL_RETURN_IF_ERROR(server->tokens_.Reload());
  RpcServer::Options options{.address = settings.listen.ToString(),
                             .max_connection_age = settings.max_connection_age};
  if (!settings.tls_cert.empty()) {
    ABSL_ASSIGN_OR_RETURN(options.certificates, CertificatesOf(settings));
  }
  ABSL_ASSIGN_OR_RETURN(server->rpc_, RpcServer::Listen(options, server->core_, server->tokens_));
  server->address_.port = server->rpc_->port();
  if (std::optional<Address>& address = server->metrics_address_) {
    ABSL_ASSIGN_OR_RETURN(address->port, server->metrics_->Listen(address->ToString()));
  }
  return server;
}

Server::~Server() { Close(); }

absl::Status Server::Load(Runtime& runtime, Runtime* reference) {
  reference_ = reference;
  ABSL_RETURN_IF_ERROR(core_.Start(runtime));
  const ModelStore::Changes changes = RefreshModels(true);
  if (!changes.errors.empty()) return changes.errors.front();
  if (!settings_.default_model.empty()) {
    ABSL_RETURN_IF_ERROR(core_.models().Find(settings_.default_model, 0).status()).SetPrepend()
        << "--default-model is wrong: ";
  }
  core_.calls().Serve();
  PublishReadiness();
  return absl::OkStatus();
}

ModelStore::Changes Server::RefreshModels(bool retry) {
  ModelStore::Changes changes = core_.RefreshModels(retry, reference_);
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
  absl::Status health = core_.Tick();
  if (!health.ok()) PublishReadiness();
  return health;
}

void Server::Drain() {
  core_.calls().Drain();
  PublishReadiness();
}

void Server::PublishReadiness() {
  const std::lock_guard lock(rpc_mutex_);
  if (rpc_ != nullptr) rpc_->SetReady(core_.calls().phase() == CallRegistry::Phase::kServing);
}

void Server::Close() {
  Drain();
  core_.calls().FailAll(
      absl::UnavailableError("the server stopped before the job ended; try again"));
  metrics_->StopListening();
  const std::lock_guard lock(rpc_mutex_);
  rpc_.reset();
}

ServerState Server::state() const {
  ServerState state{.ready = core_.calls().phase() == CallRegistry::Phase::kServing,
                    .open_calls = core_.calls().open_calls(),
                    .backlog = core_.engine().Backlog(),
                    .engine = core_.engine().stats(),
                    .memory = core_.memory().stats(),
                    .model_load_failures = model_load_failures_};
  for (const auto& model : core_.models().List()) state.models.push_back(model->info());
  return state;
}

void Server::OnCall(const CallReport& report) {
  metrics_->OnCall(report);
  LogCall(report);
}

void Server::OnBatch(const BatchReport& report) { metrics_->OnBatch(report); }

}  // namespace stillvox
