// From float sums to fixed-point Moments, and from Moments to a norm's coefficients.
#ifndef STILLVOX_KERNELS_CONVOLUTION_MOMENTS_H_
#define STILLVOX_KERNELS_CONVOLUTION_MOMENTS_H_

#include <cmath>
#include <cstdint>

#include "kernels/convolution/convolution.h"

namespace stillvox::kernels::convolution {

constexpr int kMomentChannels = 4;
constexpr float kFixedPointScale = 1 << 24;

// Part 0 is the nearest integer to `value`, and part 1 the remainder in 2^-24ths.
STILLVOX_HOST_DEVICE int64_t FixedPointPart(float value, int part) {
  return llrintf(part == 0 ? value : (value - rintf(value)) * kFixedPointScale);
}

STILLVOX_HOST_DEVICE double FromFixedPoint(int64_t whole, int64_t fractions) {
  return static_cast<double>(whole) + static_cast<double>(fractions) * (1.0 / kFixedPointScale);
}

// A channel's norm is gain * x + offset.
struct alignas(8) Affine {
  float gain;
  float offset;
};

STILLVOX_HOST_DEVICE Affine AffineOf(const FoldedNorm& norm, int channels, int item, int channel) {
  const int per_group = channels / kMomentChannels / norm.groups;
  const Moments* group =
      norm.moments +
      (int64_t{item} * norm.groups + channel / kMomentChannels / per_group) * per_group;
  double sum = 0;
  double squares = 0;
  for (int i = 0; i < per_group; ++i) {
    sum += FromFixedPoint(group[i].sum[0], group[i].sum[1]);
    squares += FromFixedPoint(group[i].squares[0], group[i].squares[1]);
  }
  const double inv_count =
      1 / fmax(static_cast<double>(group->voxels * per_group * kMomentChannels), 1.0);
  const double mean = sum * inv_count;
  const auto variance = static_cast<float>(fmax(squares * inv_count - mean * mean, 0.0));
  const float gain = norm.weight[channel] / sqrtf(variance + norm.eps);
  const float offset = norm.bias[channel] - gain * static_cast<float>(mean);
  if (norm.modulation == nullptr) return {gain, offset};
  const float* scale = norm.modulation + item * norm.modulation_stride + channel;
  return {gain * (1 + scale[0]), offset * (1 + scale[0]) + scale[channels]};
}

}  // namespace stillvox::kernels::convolution

#endif  // STILLVOX_KERNELS_CONVOLUTION_MOMENTS_H_
