// From sums to Moments, and from Moments to a norm.
#ifndef STILLVOX_KERNELS_CONVOLUTION_MOMENTS_H_
#define STILLVOX_KERNELS_CONVOLUTION_MOMENTS_H_

#include <cmath>
#include <cstdint>

#include "kernels/convolution/convolution.h"

namespace stillvox::kernels::convolution {

constexpr int kQuad = 4;
constexpr float kFractions = 1 << 24;

// Part 0 is the whole part of `value`, and part 1 the fractions that are left.
STILLVOX_HOST_DEVICE int64_t PartOf(float value, int part) {
  return llrintf(part == 0 ? value : (value - rintf(value)) * kFractions);
}

STILLVOX_HOST_DEVICE double Joined(int64_t whole, int64_t fractions) {
  return static_cast<double>(whole) + static_cast<double>(fractions) * (1.0 / kFractions);
}

// A channel's norm is gain * x + offset.
struct alignas(8) Affine {
  float gain;
  float offset;
};

STILLVOX_HOST_DEVICE Affine AffineOf(const FoldedNorm& norm, int channels, int item, int channel) {
  const int quads = channels / kQuad / norm.groups;
  const Moments* group =
      norm.moments + (int64_t{item} * norm.groups + channel / kQuad / quads) * quads;
  double sum = 0;
  double squares = 0;
  for (int i = 0; i < quads; ++i) {
    sum += Joined(group[i].sum[0], group[i].sum[1]);
    squares += Joined(group[i].squares[0], group[i].squares[1]);
  }
  const double share = 1 / fmax(static_cast<double>(group->voxels * quads * kQuad), 1.0);
  const double mean = sum * share;
  const auto variance = static_cast<float>(fmax(squares * share - mean * mean, 0.0));
  const float gain = norm.weight[channel] / sqrtf(variance + norm.eps);
  const float offset = norm.bias[channel] - gain * static_cast<float>(mean);
  if (norm.modulation == nullptr) return {gain, offset};
  const float* own = norm.modulation + item * norm.modulation_stride + channel;
  return {gain * (1 + own[0]), offset * (1 + own[0]) + own[channels]};
}

}  // namespace stillvox::kernels::convolution

#endif  // STILLVOX_KERNELS_CONVOLUTION_MOMENTS_H_
