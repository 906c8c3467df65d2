// The arithmetic that is done once a channel, shared by the CPU twin and the CUDA kernels. With it
// each pass over the voxels needs only a few coefficients a channel.
#ifndef STILLVOX_KERNELS_GROUP_NORM_ALGEBRA_H_
#define STILLVOX_KERNELS_GROUP_NORM_ALGEBRA_H_

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/group_norm/group_norm.h"

#ifdef __CUDACC__
#include "kernels/common/cuda_support.cuh"
#else
#include "kernels/common/cpu_scalar.h"
#endif

namespace stillvox::kernels::group_norm {

struct ChannelRange {
  int64_t first;
  int64_t count;
};

STILLVOX_HOST_DEVICE ChannelRange ChannelsOf(const GroupNormProblem& problem, int64_t group) {
  // Both fit in 31 bits, and a GPU divides 64 slowly.
  const int64_t width = CeilDiv<uint32_t>(problem.channels, problem.groups);
  const int64_t rest = problem.channels - group * width;
  return {group * width, rest < width ? rest : width};
}

#ifdef __CUDACC__
using Half = __half;
using BFloat16 = __nv_bfloat16;
#else
using cpu::BFloat16;
using cpu::Half;
#endif

// One value of a ChannelVector, not yet converted. A GPU stalls on a load only where it first uses
// the value, so keeping loads apart from conversions lets several of them overlap.
class RawValue {
 public:
  STILLVOX_HOST_DEVICE RawValue(const ChannelVector& vector, int64_t item, int64_t channel) {
    const int64_t i = item * vector.item_stride + channel;
    const int size = vector.data == nullptr ? 0 : SizeOf(vector.type);
    if (size == 2) narrow_ = static_cast<const uint16_t*>(vector.data)[i];
    if (size == 4) single_ = static_cast<const float*>(vector.data)[i];
    if (size == 8) wide_ = static_cast<const double*>(vector.data)[i];
  }

  template <typename Real = double>
  STILLVOX_HOST_DEVICE Real Value(const ChannelVector& vector,
                                  std::type_identity_t<Real> if_absent = 0) const {
    const float narrow = vector.type == DataType::kFloat16
                             ? static_cast<float>(std::bit_cast<Half>(narrow_))
                             : static_cast<float>(std::bit_cast<BFloat16>(narrow_));
    return vector.data == nullptr ? if_absent : static_cast<Real>(wide_) + (single_ + narrow);
  }

 private:
  uint16_t narrow_ = 0;
  float single_ = 0;
  double wide_ = 0;
};

STILLVOX_HOST_DEVICE double Read(const ChannelVector& vector, int64_t item, int64_t channel,
                                 double if_absent = 0) {
  return RawValue(vector, item, channel).Value(vector, if_absent);
}

template <typename Real>
STILLVOX_HOST_DEVICE void WriteIfWanted(void* array, int64_t index, double value) {
  if (array != nullptr) static_cast<Real*>(array)[index] = static_cast<Real>(value);
}

// A parameter's gradient, in T if `narrow` and else in the type of the statistics.
template <typename T>
STILLVOX_HOST_DEVICE void WriteGradient(void* array, bool narrow, int64_t index, double value) {
  if constexpr (sizeof(T) > 2) {
    WriteIfWanted<T>(array, index, value);
  } else if (!narrow) {
    WriteIfWanted<float>(array, index, value);
  } else if (array != nullptr) {
    static_cast<T*>(array)[index] = T(static_cast<float>(value));
  }
}

// A set of values, described without the cancellation that a sum of squares suffers.
template <typename Real>
struct alignas(16) Moments {
  Real count = 0;
  Real mean = 0;
  // The sum of squared distances from the mean.
  Real m2 = 0;

  // Chan's rule for the union of two sets.
  STILLVOX_HOST_DEVICE void Merge(const Moments& other) {
    if (other.count == 0) return;
    const Real distance = other.mean - mean;
    const Real fraction = other.count / (count + other.count);
    m2 += other.m2 + distance * (distance * (count * fraction));
    mean += distance * fraction;
    count += other.count;
  }
};

// The type that the backward pass computes in. A parameter's gradient sums a term from every voxel,
// and is right to its last place only if the terms are finer than the input.
template <typename T>
using GradientReal = std::conditional_t<sizeof(T) == 2, float, double>;

// Sums over the live voxels of a channel. dz is the gradient before the activation.
template <typename Real>
struct alignas(16) GradientSums {
  Real count = 0;
  Real centred = 0;
  Real dz = 0;
  Real dz_centred = 0;

  template <typename Other>
  STILLVOX_HOST_DEVICE void Merge(const GradientSums<Other>& other) {
    count += other.count;
    centred += other.centred;
    dz += other.dz;
    dz_centred += other.dz_centred;
  }
};

// Before the activation, z = (x - centre) * gain + offset. Subtracting first keeps the digits of a
// small deviation on a large mean.
template <typename Real>
struct alignas(16) ChannelMap {
  Real centre;
  Real gain;
  Real offset;
};

// dx = dz * gain + (x - centre) * slope + constant.
template <typename Real>
struct GradientMap {
  Real slope;
  Real constant;
};

struct RawChannel {
  STILLVOX_HOST_DEVICE RawChannel(const GroupNormProblem& problem, int64_t item, int64_t channel)
      : pre(problem.pre, item, channel),
        weight(problem.weight, item, channel),
        bias(problem.bias, item, channel),
        scale(problem.scale, item, channel),
        shift(problem.shift, item, channel) {}

  RawValue pre, weight, bias, scale, shift;
};

// The parameters of one channel of one item.
struct Channel {
  STILLVOX_HOST_DEVICE Channel(double pre, double weight, double bias, double scale, double shift)
      : pre(pre), weight(weight), bias(bias), factor(1 + scale), shift(shift) {}

  STILLVOX_HOST_DEVICE Channel(const GroupNormProblem& problem, const RawChannel& raw)
      : Channel(raw.pre.Value(problem.pre), raw.weight.Value(problem.weight, 1),
                raw.bias.Value(problem.bias), raw.scale.Value(problem.scale),
                raw.shift.Value(problem.shift)) {}

  STILLVOX_HOST_DEVICE Channel(const GroupNormProblem& problem, int64_t item, int64_t channel)
      : Channel(problem, RawChannel(problem, item, channel)) {}

  double pre;
  double weight;
  double bias;
  // 1 + scale.
  double factor;
  double shift;
};

// The statistics of one group of one item.
struct Group {
  STILLVOX_HOST_DEVICE Group(double mean, double variance, double eps)
      : mean(mean), rstd(variance + eps == 0 ? 0 : 1 / std::sqrt(variance + eps)) {}

  template <typename Stored>
  STILLVOX_HOST_DEVICE static Group Saved(const GroupNormProblem& problem,
                                          const GroupNormGradients& gradients, int64_t index) {
    return {static_cast<const Stored*>(gradients.mean)[index],
            static_cast<const Stored*>(gradients.variance)[index], problem.eps};
  }

  template <typename Real>
  STILLVOX_HOST_DEVICE ChannelMap<Real> Map(const Channel& channel) const {
    const double gain = rstd * channel.weight * channel.factor;
    const double centre = mean - channel.pre;
    const auto rounded = static_cast<Real>(centre);
    // The offset takes back what rounding the centre has lost.
    const double offset = channel.bias * channel.factor + channel.shift + (rounded - centre) * gain;
    return {rounded, static_cast<Real>(gain), static_cast<Real>(offset)};
  }

  double mean;
  double rstd;
};

// What the gradient of x needs from its whole group: sums over the group's channels.
struct GroupSums {
  STILLVOX_HOST_DEVICE void Add(const Channel& channel, const GradientSums<double>& sums) {
    count += sums.count;
    centred += sums.centred;
    dz += channel.weight * channel.factor * sums.dz;
    dz_centred += channel.weight * channel.factor * sums.dz_centred;
  }

  double count = 0;
  double centred = 0;
  double dz = 0;
  double dz_centred = 0;
};

// One item's term of the gradients of weight and bias.
struct AffineGradient {
  double weight = 0;
  double bias = 0;
};

// Writes the gradients of pre, scale and shift at `index`, and gives the rest to the caller.
template <typename T, typename Real>
STILLVOX_HOST_DEVICE AffineGradient FinishChannel(const Group& group, const GroupSums& total,
                                                  const Channel& channel,
                                                  const GradientSums<double>& sums,
                                                  const GroupNormGradients& gradients,
                                                  int64_t index, GradientMap<Real>& map) {
  const double fraction = total.count == 0 ? 0 : 1 / total.count;
  // Centred values sum to zero, so what is left is the rounding of the saved mean.
  const double drift = total.centred * fraction;
  const double weight = -group.rstd * fraction;
  const double slope = weight * group.rstd * group.rstd * (total.dz_centred - drift * total.dz);
  const double constant = weight * total.dz - slope * drift;
  const double gain = group.rstd * channel.weight * channel.factor;
  const double dz_normalised = (sums.dz_centred - drift * sums.dz) * group.rstd;
  map = {static_cast<Real>(slope), static_cast<Real>(constant)};
  WriteGradient<T>(gradients.pre, gradients.narrow_per_item, index,
                   sums.dz * gain + sums.centred * slope + sums.count * constant);
  WriteGradient<T>(gradients.scale, gradients.narrow_per_item, index,
                   channel.weight * dz_normalised + channel.bias * sums.dz);
  WriteGradient<T>(gradients.shift, gradients.narrow_per_item, index, sums.dz);
  return {channel.factor * dz_normalised, channel.factor * sums.dz};
}

// Sums one channel's terms, which are laid out as (items, channels).
template <typename T>
STILLVOX_HOST_DEVICE void WriteAffineGradient(const GroupNormProblem& problem,
                                              const AffineGradient* terms, int64_t channel,
                                              const GroupNormGradients& gradients) {
  AffineGradient sum;
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
  for (int64_t item = 0; item < problem.items; ++item) {
    sum.weight += terms[item * problem.channels + channel].weight;
    sum.bias += terms[item * problem.channels + channel].bias;
  }
  WriteGradient<T>(gradients.weight, gradients.narrow_shared, channel, sum.weight);
  WriteGradient<T>(gradients.bias, gradients.narrow_shared, channel, sum.bias);
}

}  // namespace stillvox::kernels::group_norm

#endif  // STILLVOX_KERNELS_GROUP_NORM_ALGEBRA_H_
