// What the pass over queries leaves for the pass over keys.
#ifndef STILLVOX_KERNELS_ATTENTION_QUERY_SCALARS_CUH_
#define STILLVOX_KERNELS_ATTENTION_QUERY_SCALARS_CUH_

#include "kernels/common/ptx.cuh"

namespace stillvox::kernels::attention {

// What the backward pass needs of a query: its log-sum-exp in base 2, and d_out . out.
struct alignas(8) QueryScalars {
  __device__ __forceinline__ float Weight(float dot, float log2_scale) const {
    return gpu::Exp2(fmaf(dot, log2_scale, -log2_sum));
  }

  float log2_sum;
  float delta;
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_QUERY_SCALARS_CUH_
