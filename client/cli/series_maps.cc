#include "client/cli/series_maps.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "client/formats/samples.h"

namespace stillvox::client {
namespace {

uint64_t VoxelsOf(const Shape& shape) { return shape.x * shape.y * shape.z; }
uint64_t VolumesOf(const Shape& shape) { return shape.channels * shape.frames; }

}  // namespace

std::vector<float> VolumeOf(const ArrayView& series, uint64_t volume) {
  const size_t count = VoxelsOf(series.shape);
  const size_t bytes = count * SizeOf(series.type);
  const Shape shape{series.shape.x, series.shape.y, series.shape.z};
  std::vector<float> values =
      ToFloats({shape, series.type, series.bytes.subspan(volume * bytes, bytes)});
  if (series.type == VoxelType::kComplex64) {
    for (size_t i = 0; i < count; ++i) values[i] = std::hypot(values[2 * i], values[2 * i + 1]);
  }
  values.resize(count);
  return values;
}

uint64_t TypicalVolume(const ArrayView& series) {
  std::vector<std::pair<double, uint64_t>> sums;
  for (uint64_t volume = 0; volume < VolumesOf(series.shape); ++volume) {
    double sum = 0;
    for (const float value : VolumeOf(series, volume))
      sum += std::isfinite(value) ? std::abs(value) : 0;
    sums.emplace_back(sum, volume);
  }
  std::ranges::sort(sums);
  return sums[(sums.size() - 1) / 2].second;
}

std::vector<float> SeriesNoiseMap(const ArrayView& sigma) {
  const std::span<const float> values = sigma.As<float>();
  std::vector<float> map(VoxelsOf(sigma.shape));
  std::vector<float> applied;
  for (size_t voxel = 0; voxel < map.size(); ++voxel) {
    applied.clear();
    for (size_t i = voxel; i < values.size(); i += map.size()) {
      if (values[i] > 0) applied.push_back(values[i]);
    }
    if (applied.empty()) continue;
    const auto middle = applied.begin() + (std::ssize(applied) - 1) / 2;
    std::ranges::nth_element(applied, middle);
    map[voxel] = *middle;
  }
  return map;
}

std::vector<float> ResidualRms(const ArrayView& before, const ArrayView& after) {
  std::vector<double> sums(VoxelsOf(before.shape));
  std::vector<int> counts(sums.size());
  for (uint64_t volume = 0; volume < VolumesOf(before.shape); ++volume) {
    const std::vector<float> input = VolumeOf(before, volume);
    const std::vector<float> result = VolumeOf(after, volume);
    for (size_t i = 0; i < sums.size(); ++i) {
      const double residual = double{input[i]} - result[i];
      if (!std::isfinite(residual)) continue;
      sums[i] += residual * residual;
      ++counts[i];
    }
  }
  std::vector<float> rms(sums.size());
  std::ranges::transform(sums, counts, rms.begin(), [](double sum, int count) {
    return static_cast<float>(std::sqrt(sum / std::max(count, 1)));
  });
  return rms;
}

}  // namespace stillvox::client
