#include "client/cli/inquire.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/console.h"

namespace stillvox::client {
namespace {

std::string DescribeControls(const ModelInfo& model) {
  std::vector<std::string_view> names;
  if (model.supports_coils) names.emplace_back("coils");
  if (model.supports_g_factor) names.emplace_back("g-factor");
  if (model.supports_sigma_scale) names.emplace_back("sigma-scale");
  if (model.supports_joint_frames) names.emplace_back("frames");
  return names.empty() ? "none" : absl::StrJoin(names, ",");
}

}  // namespace

bool PrintModels(Connection& connection) {
  absl::Status status = connection.Start();
  if (status.ok()) status = connection.Get().status();
  if (!status.ok()) {
    PrintError(status);
    return false;
  }
  constexpr size_t kColumns = 8;
  std::vector<std::array<std::string, kColumns>> rows = {
      {"NAME", "VERSION", "DEFAULT", "CHANNELS", "SIGMA", "OUTPUTS", "CONTROLS", "DESCRIPTION"}};
  for (const ModelInfo& model : connection.Get()->models) {
    rows.push_back({model.name, absl::StrCat(model.version), model.is_default ? "yes" : "no",
                    absl::StrCat(model.input_channels),
                    model.estimates_sigma ? "optional" : "required",
                    absl::StrJoin(model.outputs, ","), DescribeControls(model), model.description});
  }
  std::array<int, kColumns> widths = {};
  for (const auto& row : rows) {
    for (size_t i = 0; i < kColumns; ++i) widths[i] = std::max<int>(widths[i], row[i].size());
  }
  for (const auto& row : rows) {
    for (size_t i = 0; i + 1 < kColumns; ++i) absl::PrintF("%-*s  ", widths[i], row[i]);
    absl::PrintF("%s\n", row.back());
  }
  return true;
}

bool PrintHealth(Options options, const CallOptions& call) {
  if (options.addresses.empty()) options.addresses = Options().addresses;
  const absl::StatusOr<Client> client = Client::Create(options);
  if (!client.ok()) {
    PrintError(client.status());
    return false;
  }
  bool ready = true;
  for (const Health& health : client->CheckHealth(call)) {
    ready &= health.status.ok();
    absl::FPrintF(health.status.ok() ? stdout : stderr, "%s: %s\n", health.address,
                  health.status.ok() ? "ready" : health.status.message());
  }
  return ready;
}

}  // namespace stillvox::client
