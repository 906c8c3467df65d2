// The arithmetic of the sm80 kernels, which take 16-bit values in vectors of eight. At the rate of
// DRAM, an SM has time for about 25 instructions and three SFU operations a value.
#ifndef STILLVOX_KERNELS_GROUP_NORM_SM80_VECTOR_MATH_CUH_
#define STILLVOX_KERNELS_GROUP_NORM_SM80_VECTOR_MATH_CUH_

#include "kernels/group_norm/block.cuh"
#include "kernels/group_norm/launchers.cuh"
#include "kernels/ptx/math.cuh"

namespace stillvox::kernels::group_norm {

template <typename T, bool kChannelsLast>
using PackedTraits = KernelTraits<T, kChannelsLast, 8>;

template <typename Function>
void WithPackedTraits(const GroupNormProblem& problem, Function function) {
  const auto with = [&]<typename T>(T) {
    problem.channels_last ? function(PackedTraits<T, true>{}) : function(PackedTraits<T, false>{});
  };
  problem.type == DataType::kFloat16 ? with(__half{}) : with(__nv_bfloat16{});
}

template <typename Traits>
struct Unpacked {
  __device__ explicit Unpacked(const uint4& vector) {
    const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<typename Traits::Element, __half>) {
        const float2 pair = __half22float2(reinterpret_cast<const __half2&>(pairs[i]));
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      } else {
        values[2 * i] = __uint_as_float(pairs[i] << 16);
        values[2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000);
      }
    }
  }

  __device__ float& operator[](int i) { return values[i]; }

  __device__ uint4 Pack() const {
    const auto pair = [&](int i) {
      return ptx::cvt_rn_x2<typename Traits::Element>(values[i], values[i + 1]);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  float values[8];
};

// Where channel c of a tile has its 16 bytes in shared memory. With channels last, neighbouring
// lanes have channels eight apart, which without the swizzle would be in one bank.
template <typename Traits>
__device__ int Swizzle(int c) {
  return Traits::kChannelsLast ? c ^ (c >> 3 & 7) : c;
}

// The maps of a lane's channels. With h = z / 2, silu(z) = h + h tanh(h), which takes one SFU
// operation where the sigmoid takes two.
template <typename Traits>
class LaneMaps {
 public:
  // `first` is the lane's first channel in `table`.
  __device__ LaneMaps(const ChannelMap<float>* table, int first, bool silu) : silu_(silu) {
#pragma unroll
    for (int i = 0; i < Traits::kChannels; ++i) {
      const ChannelMap<float> map = table[Swizzle<Traits>(first + i)];
      centre_[i] = map.centre;
      gain_[i] = map.gain * (silu ? 0.5F : 1);
      offset_[i] = map.offset * (silu ? 0.5F : 1);
    }
  }

  // Turns maps for a mean of 0 and a variance of 1 into a group's own.
  __device__ void Rescale(float mean, float rstd) {
#pragma unroll
    for (int i = 0; i < Traits::kChannels; ++i) {
      centre_[i] += mean;
      gain_[i] *= rstd;
    }
  }

  __device__ uint4 Output(const uint4& vector) const {
    Unpacked<Traits> h(vector);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      h[i] = (h[i] - centre_[Slot(i)]) * gain_[Slot(i)] + offset_[Slot(i)];
    if (silu_) {
#pragma unroll
      for (int i = 0; i < 8; ++i) h[i] += h[i] * ptx::tanh_approx(h[i]);
    }
    return h.Pack();
  }

  // Adds to the sums of GradientSums that follow its count, with dz twice its value under SiLU.
  __device__ void AddGradient(const uint4& x, const uint4& dy,
                              float (&sums)[Traits::kChannels][3]) const {
    Unpacked<Traits> centred(x), dz(dy);
    BeforeActivation(centred, dz);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums[Slot(i)][0] += centred[i];
      sums[Slot(i)][1] += dz[i];
      sums[Slot(i)][2] += dz[i] * centred[i];
    }
  }

  __device__ uint4 InputGradient(const uint4& x, const uint4& dy,
                                 const GradientMap<float> (&maps)[Traits::kChannels]) const {
    Unpacked<Traits> centred(x), dz(dy);
    BeforeActivation(centred, dz);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      dz[i] = dz[i] * gain_[Slot(i)] + (centred[i] * maps[Slot(i)].slope + maps[Slot(i)].constant);
    }
    return dz.Pack();
  }

 private:
  __device__ static int Slot(int i) { return Traits::kChannelsLast ? i : 0; }

  // Turns x into x - centre, and dy into the gradient of h, or of z if there is no SiLU.
  __device__ void BeforeActivation(Unpacked<Traits>& x, Unpacked<Traits>& dy) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] -= centre_[Slot(i)];
    if (!silu_) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float h = x[i] * gain_[Slot(i)] + offset_[Slot(i)];
      const float t = ptx::tanh_approx(h);
      const float scaled = dy[i] + dy[i] * t;
      dy[i] = scaled + scaled * (h - h * t);
    }
  }

  bool silu_;
  float centre_[Traits::kChannels], gain_[Traits::kChannels], offset_[Traits::kChannels];
};

}  // namespace stillvox::kernels::group_norm

#endif  // STILLVOX_KERNELS_GROUP_NORM_SM80_VECTOR_MATH_CUH_
