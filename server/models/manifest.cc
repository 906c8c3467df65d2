#include "server/models/manifest.h"

#include <array>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "server/models/files/field.h"

namespace stillvox {
namespace {

constexpr int64_t kFormatVersion = 1;

template <typename... Kinds>
void ReadKind(const Field& root, ModelInfo& info, std::variant<Kinds...>& kind) {
  using Reader = ModelKind (*)(const Field&, ModelInfo&);
  const std::array<Reader, sizeof...(Kinds)> readers = {
      [](const Field& from, ModelInfo& to) -> ModelKind { return Kinds::Read(from, to); }...};
  kind = readers.at(root["architecture"].Choice<size_t>({Kinds::kArchitecture...}))(root, info);
}

Manifest Read(const Field& root) {
  root["format_version"].Require(root["format_version"].Integer(0, INT32_MAX) == kFormatVersion,
                                 absl::StrCat(kFormatVersion, ", or the server be upgraded"));
  Manifest manifest;
  manifest.info.name = root["name"].Name();
  manifest.info.version = static_cast<uint32_t>(root["version"].Integer(1, UINT32_MAX));
  manifest.info.description = root["description"].Text(1000);
  ReadKind(root, manifest.info, manifest.kind);
  manifest.info.untrained = root.Has("untrained") && root["untrained"].Boolean();
  // libtorch skips a zip file's own checksums, and would run damaged code.
  if (manifest.info.device_bound || root.Has("crc32")) {
    manifest.crc32 = static_cast<uint32_t>(root["crc32"].Integer(0, UINT32_MAX));
  }
  return manifest;
}

}  // namespace

absl::StatusOr<Manifest> ParseManifest(std::string_view text) {
  try {
    const auto json = nlohmann::json::parse(text);
    return Read(Field(json, ""));
  } catch (const nlohmann::json::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("not valid JSON: ", error.what()));
  } catch (const std::invalid_argument& error) {
    return absl::InvalidArgumentError(error.what());
  }
}

}  // namespace stillvox
