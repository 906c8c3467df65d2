// The arithmetic of the one-launch kernels, which take 16-bit values eight at a time. At the
// memory's rate a processor has time for about 25 instructions and three special functions a value.
#ifndef STILLVOX_KERNELS_GROUP_NORM_PACKED_CUH_
#define STILLVOX_KERNELS_GROUP_NORM_PACKED_CUH_

#include "kernels/common/ptx.cuh"
#include "kernels/group_norm/block.cuh"
#include "kernels/group_norm/one_launch.cuh"

namespace stillvox::kernels::group_norm {

template <typename T, bool kLast>
using PackedForm = Form<T, kLast, 8>;

template <typename Function>
void WithPackedForm(const GroupNormProblem& problem, Function function) {
  const auto with = [&]<typename T>(T) {
    problem.channels_last ? function(PackedForm<T, true>{}) : function(PackedForm<T, false>{});
  };
  problem.type == DataType::kFloat16 ? with(__half{}) : with(__nv_bfloat16{});
}

template <typename F>
struct Unpacked {
  __device__ explicit Unpacked(const uint4& vector) {
    const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<typename F::Element, __half>) {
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
      return gpu::PackPair<typename F::Element>(values[i], values[i + 1]);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  float values[8];
};

// Within 1e-5, as measured on Hopper.
__device__ inline float Tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Where channel c of a tile has its 16 bytes in shared memory. Neighbouring lanes have channels
// eight apart if those are last, and would otherwise meet in one bank.
template <typename F>
__device__ int Place(int c) {
  return F::kLast ? c ^ (c >> 3 & 7) : c;
}

// The maps of a lane's channels. With h = z / 2, silu(z) = h + h tanh(h), which takes one special
// function where the sigmoid takes two.
template <typename F>
class LaneMaps {
 public:
  // `first` is the lane's first channel in `table`.
  __device__ LaneMaps(const ChannelMap<float>* table, int first, bool silu) : silu_(silu) {
#pragma unroll
    for (int i = 0; i < F::kChannels; ++i) {
      const ChannelMap<float> map = table[Place<F>(first + i)];
      centre_[i] = map.centre;
      gain_[i] = map.gain * (silu ? 0.5F : 1);
      offset_[i] = map.offset * (silu ? 0.5F : 1);
    }
  }

  // Turns maps for a mean of 0 and a variance of 1 into a group's own.
  __device__ void Rescale(float mean, float rstd) {
#pragma unroll
    for (int i = 0; i < F::kChannels; ++i) {
      centre_[i] += mean;
      gain_[i] *= rstd;
    }
  }

  __device__ uint4 Output(const uint4& vector) const {
    Unpacked<F> h(vector);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      h[i] = (h[i] - centre_[Slot(i)]) * gain_[Slot(i)] + offset_[Slot(i)];
    if (silu_) {
#pragma unroll
      for (int i = 0; i < 8; ++i) h[i] += h[i] * Tanh(h[i]);
    }
    return h.Pack();
  }

  // Adds to the sums of GradientSums that follow its count, with dz twice its value under SiLU.
  __device__ void AddGradient(const uint4& x, const uint4& dy,
                              float (&sums)[F::kChannels][3]) const {
    Unpacked<F> centred(x), dz(dy);
    BeforeActivation(centred, dz);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums[Slot(i)][0] += centred[i];
      sums[Slot(i)][1] += dz[i];
      sums[Slot(i)][2] += dz[i] * centred[i];
    }
  }

  __device__ uint4 InputGradient(const uint4& x, const uint4& dy,
                                 const GradientMap<float> (&maps)[F::kChannels]) const {
    Unpacked<F> centred(x), dz(dy);
    BeforeActivation(centred, dz);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      dz[i] = dz[i] * gain_[Slot(i)] + (centred[i] * maps[Slot(i)].slope + maps[Slot(i)].constant);
    }
    return dz.Pack();
  }

 private:
  __device__ static int Slot(int i) { return F::kLast ? i : 0; }

  // Turns x into x - centre, and dy into the gradient of h, or of z if there is no SiLU.
  __device__ void BeforeActivation(Unpacked<F>& x, Unpacked<F>& dy) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] -= centre_[Slot(i)];
    if (!silu_) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float h = x[i] * gain_[Slot(i)] + offset_[Slot(i)];
      const float t = Tanh(h);
      const float scaled = dy[i] + dy[i] * t;
      dy[i] = scaled + scaled * (h - h * t);
    }
  }

  bool silu_;
  float centre_[F::kChannels], gain_[F::kChannels], offset_[F::kChannels];
};

}  // namespace stillvox::kernels::group_norm

#endif  // STILLVOX_KERNELS_GROUP_NORM_PACKED_CUH_
