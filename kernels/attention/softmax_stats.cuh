// What the dQ pass leaves for the dK/dV pass.
#ifndef STILLVOX_KERNELS_ATTENTION_SOFTMAX_STATS_CUH_
#define STILLVOX_KERNELS_ATTENTION_SOFTMAX_STATS_CUH_

#include "kernels/ptx/math.cuh"

namespace stillvox::kernels::attention {

// Of one query: its log-sum-exp in base 2, from which P is recomputed, and delta = dot(dO, O).
struct alignas(8) SoftmaxStats {
  __device__ __forceinline__ float Probability(float score, float log2_scale) const {
    return ptx::ex2_approx(fmaf(score, log2_scale, -lse_log2));
  }

  float lse_log2;
  float delta;
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SOFTMAX_STATS_CUH_
