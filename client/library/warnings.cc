#include "client/library/warnings.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstring>

#include "absl/strings/str_format.h"

namespace stillvox::client {
namespace {

// Of the bright signal. Below it a lone volume gains little, and its sigma is easily read too high.
constexpr double kQuietSigma = 0.006;
// An estimate that is 3% off leaves a bias of 3% in a signal as strong as the other coils' floor.
// That is told if it reaches this share of the bright signal.
constexpr double kHighFloor = 0.15;

template <typename T>
T At(const ArrayView& image, size_t index) {
  T voxel;
  std::memcpy(&voxel, &image.bytes[index * sizeof(T)], sizeof(T));
  return voxel;
}

float MagnitudeAt(const ArrayView& image, size_t index) {
  switch (image.type) {
    case VoxelType::kInt16:
      return std::abs(static_cast<float>(At<int16_t>(image, index)));
    case VoxelType::kUint16:
      return At<uint16_t>(image, index);
    case VoxelType::kFloat16:
      return std::abs(static_cast<float>(At<_Float16>(image, index)));
    case VoxelType::kFloat32:
      return std::abs(At<float>(image, index));
    case VoxelType::kComplex64:
      return std::abs(At<std::complex<float>>(image, index));
  }
  return 0;
}

// The 99.5th percentile of a few thousand of the first volume's finite voxels, or 0.
double BrightSignal(const ArrayView& image) {
  const size_t voxels = image.shape.x * image.shape.y * image.shape.z;
  std::vector<float> sample;
  // An odd step seldom keeps to one column.
  for (size_t i = 0; i < voxels; i += (voxels >> 12) | 1) {
    if (const float value = MagnitudeAt(image, i); std::isfinite(value)) sample.push_back(value);
  }
  if (sample.empty()) return 0;
  const auto nth = sample.end() - 1 - std::ssize(sample) / 200;
  std::ranges::nth_element(sample, nth);
  return *nth;
}

}  // namespace

std::vector<std::string> WarningsAbout(const Job& job, const Result& result) {
  if (!result.sigma_estimated || result.sigma <= 0) return {};
  const double bright = BrightSignal(job.image);
  if (bright == 0) return {};
  const double sigma = result.sigma / bright;
  const double floor = job.coils > 1 ? sigma * std::sqrt(2.0 * (job.coils - 1)) : 0;
  if (floor > kHighFloor) {
    return {absl::StrFormat(
        "the noise floor of its %d coils, %.0f%% of its bright signal, was taken off with an "
        "estimated sigma, so signal near or below that may be biased by 3%% to 30%%; give a sigma",
        job.coils, 100 * floor)};
  }
  if (sigma < kQuietSigma && !result.joint_frames) {
    return {absl::StrFormat(
        "its noise is only %.2g%% of its bright signal, so denoising gains little and may remove "
        "fine detail; look at what was removed, or give a sigma",
        100 * sigma)};
  }
  return {};
}

}  // namespace stillvox::client
