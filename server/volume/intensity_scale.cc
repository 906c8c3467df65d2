#include "server/volume/intensity_scale.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/volume/convert.h"

namespace stillvox {

float MeasureIntensityScale(VoxelType type, const std::byte* voxels, const Extent& extent,
                            int64_t channels) {
  constexpr int64_t kSamples = 1 << 18;
  const int64_t count = extent.voxels() * channels;
  int64_t step = (count + kSamples - 1) / kSamples;
  // A step that shares a factor with a slice would meet the same few columns again and again.
  while (std::gcd(step, extent.x * extent.y) != 1) ++step;

  std::vector<float> magnitudes;
  magnitudes.reserve(count / step + 1);
  for (int64_t i = 0; i < count; i += step) {
    float parts[2] = {};
    for (int part = 0; part < Parts(type); ++part) {
      parts[part] = kernels::volume::Load(type, voxels, i, part);
    }
    const float magnitude = std::hypot(parts[0], parts[1]);
    if (std::isfinite(magnitude)) magnitudes.push_back(magnitude);
  }
  if (magnitudes.empty()) return 1;
  const auto bright = magnitudes.end() - 1 - std::ssize(magnitudes) / 1000;
  std::ranges::nth_element(magnitudes, bright);
  const float scale = *bright > 0 ? *bright : *std::max_element(bright, magnitudes.end());
  return scale > 0 ? scale : 1;
}

}  // namespace stillvox
