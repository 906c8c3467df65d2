#include "client/node/settings.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "client/library/errors.h"
#include "client/library/validate.h"

namespace stillvox::client::node {
namespace {

absl::Status CheckEncryption(const Settings& settings) {
  const auto plain = [](const auto&... remedy) {
    return Invalid("images would travel unencrypted ", remedy...,
                   ", or accept that with --allow-plaintext");
  };
  if (!IsLocal(settings.listen) && settings.listen_tls.cert.empty()) {
    return plain("to --listen ", settings.listen, "; set --listen-cert and --listen-key");
  }
  const std::string& host = settings.forward.host;
  if (host != "::1" && !IsLocal(host + ":") && settings.forward_tls.ca.empty()) {
    return plain("to ", host, "; set --forward-ca");
  }
  for (const std::string& server : settings.server.addresses) {
    if (!IsLocal(server) && !UsesTls(settings.server.tls)) {
      return plain("to ", server, "; use --tls or --tls-ca");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Destination> ParseDestination(std::string_view text) {
  const size_t at = text.rfind('@');
  const size_t colon = text.rfind(':');
  uint32_t port = 0;
  if (at == std::string_view::npos || colon == std::string_view::npos || colon <= at + 1 ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port == 0 || port > UINT16_MAX) {
    return Invalid("write '", text, "' as AE@HOST:PORT, such as PACS@127.0.0.1:4242");
  }
  ABSL_ASSIGN_OR_RETURN(std::string title, ParseAeTitle(text.substr(0, at)));
  const std::string_view host = text.substr(at + 1, colon - at - 1);
  return Destination{std::move(title),
                     std::string(absl::StripSuffix(absl::StripPrefix(host, "["), "]")),
                     static_cast<uint16_t>(port)};
}

absl::Status CheckExposure(const Settings& settings) {
  if (!settings.allow_plaintext) {
    ABSL_RETURN_IF_ERROR(CheckEncryption(settings));
  }
  if (IsLocal(settings.listen) || settings.allow_unauthenticated ||
      settings.callers.RestrictsAddresses() || !settings.listen_tls.ca.empty()) {
    return absl::OkStatus();
  }
  return Invalid("--listen ", settings.listen,
                 " can be reached from other hosts; set --allow with an address for each caller, "
                 "or --listen-client-ca, or accept any caller with --allow-unauthenticated");
}

}  // namespace stillvox::client::node
