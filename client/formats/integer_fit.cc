#include "client/formats/integer_fit.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace stillvox::client {
namespace {

constexpr size_t kSamples = size_t{1} << 16;
constexpr double kBrightQuantile = 0.999;
// An image whose bright tissue has fewer levels than this is coarse.
constexpr double kFewestLevels = 100;
// However wild the brightest voxel, bright tissue keeps this many levels, or half of all.
constexpr double kKeptLevels = 1024;

}  // namespace

double ChooseSlope(Scalar type, std::span<const float> values, double tolerance) {
  const auto [low, high] = RangeOf(type);
  const auto size_of = [is_signed = low < 0](float value) {
    return std::isfinite(value) && (is_signed || value > 0) ? std::abs(value) : 0;
  };
  double peak = 0;
  size_t count = 0;
  bool whole = true;
  bool fits = true;
  for (const float value : values) {
    if (size_of(value) == 0) continue;
    ++count;
    peak = std::max<double>(peak, size_of(value));
    whole &= value == std::rint(value);
    fits &= std::rint(value) >= low && std::rint(value) <= high;
  }
  if (whole && fits) return 1;

  std::vector<float> sizes;
  const size_t step = count / kSamples + 1;
  for (size_t seen = 0; const float value : values) {
    if (size_of(value) > 0 && seen++ % step == 0) sizes.push_back(size_of(value));
  }
  const auto bright =
      sizes.begin() + static_cast<int64_t>(kBrightQuantile * (std::ssize(sizes) - 1));
  std::ranges::nth_element(sizes, bright);
  const bool fine = tolerance >= 1 || (tolerance == 0 && *bright >= kFewestLevels);
  if (fits && fine) return 1;
  const double top = std::min(peak, *bright * std::max(2.0, high / kKeptLevels));
  if (top <= high && fine) return 1;
  // NIfTI-1 stores it as a float, which must not be rounded down.
  return std::nextafter(static_cast<float>(top / high), INFINITY);
}

Losses CountLosses(const Encoding& encoding, std::span<const float> values) {
  const auto [low, high] = RangeOf(encoding.scalar);
  Losses losses;
  if (std::isinf(high)) return losses;
  for (const float value : values) {
    const double stored = std::rint((value - encoding.intercept) / encoding.slope);
    losses.clamped += static_cast<int64_t>(stored < low || stored > high);
    losses.nan += static_cast<int64_t>(std::isnan(value));
  }
  return losses;
}

}  // namespace stillvox::client
