#include "client/cli/connection.h"

#include "client/library/errors.h"

namespace stillvox::client {

absl::Status Connection::Start() {
  std::vector<std::string> flags;
  if (!settings_.device.empty()) flags.insert(flags.end(), {"--device", settings_.device});
  if (!settings_.models.empty()) flags.insert(flags.end(), {"--models", settings_.models});
  if (settings_.options.addresses.empty()) return server_.Start(flags);
  if (flags.empty()) return absl::OkStatus();
  return Invalid(flags[0], " is a setting of the private server; leave it out, or --server");
}

const absl::StatusOr<Service>& Connection::Get() {
  std::call_once(once_, [this] { service_ = Connect(); });
  return service_;
}

absl::StatusOr<Service> Connection::Connect() {
  Options options = settings_.options;
  if (options.addresses.empty()) {
    ABSL_ASSIGN_OR_RETURN(std::string address, server_.AwaitAddress(stop_));
    options = {.addresses = {std::move(address)}, .retry = options.retry};
  }
  ABSL_ASSIGN_OR_RETURN(Client client, Client::Create(options));
  ABSL_ASSIGN_OR_RETURN(std::vector<ModelInfo> models,
                        client.ListModels({.timeout = absl::Seconds(30), .stop = stop_}));
  return Service{std::move(client), std::move(models)};
}

absl::Status Connection::Explain(const absl::Status& status) const {
  if (!absl::IsUnavailable(status) || !settings_.options.addresses.empty()) return status;
  return absl::UnavailableError(
      absl::StrCat(status.message(), "\nThe private server's log ends:\n", server_.LogTail()));
}

}  // namespace stillvox::client
