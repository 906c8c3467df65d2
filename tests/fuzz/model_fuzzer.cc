// Gives the model loader's parsers any bytes, and checks what they accept.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <string_view>

#include "server/models/files/safetensors.h"
#include "server/models/manifest.h"
#include "server/schedule/job_plan.h"

namespace stillvox {
namespace {

void CheckTensors(std::string_view file, const StoredTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    const double bytes = std::accumulate(tensor.shape.begin(), tensor.shape.end(),
                                         tensor.type == StoredTensor::Type::kFloat32 ? 4.0 : 2.0,
                                         std::multiplies<double>());
    const bool negative = std::ranges::any_of(tensor.shape, [](int64_t n) { return n < 0; });
    const bool inside = tensor.bytes.begin() >= file.begin() && tensor.bytes.end() <= file.end();
    if (negative || !inside || bytes != static_cast<double>(tensor.bytes.size())) std::abort();
  }
}

template <typename Spec>
void CheckLevels(const Spec& unet) {
  if (unet.levels.empty() || unet.groups < 1) std::abort();
  for (const auto& level : unet.levels) {
    if (level.channels < 1 || level.channels % unet.groups != 0) std::abort();
    if (level.heads > 0 && level.channels % level.heads != 0) std::abort();
  }
}

void CheckManifest(const Manifest& manifest) {
  std::visit(
      [](const auto& kind) {
        if constexpr (requires { kind.unet; }) CheckLevels(kind.unet);
        if constexpr (requires { kind.cell_network; }) CheckLevels(kind.cell_network);
      },
      manifest.kind);
  const TileRule& rule = manifest.info.tiling;
  if (!CheckTileRule(rule).ok()) return;
  const Signature& signature = manifest.info.signature;
  const auto channels = static_cast<uint64_t>(signature.input_channels);
  const absl::StatusOr<JobPlan> plan =
      PlanJob({.x = 181, .y = 217, .z = 181, .channels = channels, .sigma = 1}, rule, signature);
  if (plan.ok() && plan->tile(0).box.voxels() > rule.max_voxels) std::abort();
}

}  // namespace
}  // namespace stillvox

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view file(reinterpret_cast<const char*>(data), size);
  if (const auto manifest = stillvox::ParseManifest(file); manifest.ok()) {
    stillvox::CheckManifest(*manifest);
  }
  if (const auto tensors = stillvox::ParseSafetensors(file); tensors.ok()) {
    stillvox::CheckTensors(file, *tensors);
  }
  return 0;
}
