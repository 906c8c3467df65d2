// The two GEMM shapes of attention on wgmma, for heads of 64, with A in registers and B in a
// pipeline stage. All of it needs sm_90a.
#ifndef STILLVOX_KERNELS_ATTENTION_SM90_GEMM_CUH_
#define STILLVOX_KERNELS_ATTENTION_SM90_GEMM_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/common/fragment.cuh"
#include "kernels/ptx/compiler_fence.cuh"
#include "kernels/ptx/sync.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace stillvox::kernels::attention {

// Presents fragments side by side as the flat list of accumulators that wgmma takes.
template <int kCount>
struct FlatAccumulators {
  __device__ __forceinline__ float& operator[](int i) const { return fragments[i / 8].at[i % 8]; }

  gpu::AccumFragment (&fragments)[kCount];
};

// Issues c = a * b, or c += a * b. Each warp has its own 16 rows of a and c. b is at `address` plus
// `offset` in shared memory, as TMA has swizzled it.
template <typename T, bool kAccumulate, bool kTransB, int kCount>
__device__ __forceinline__ void IssueWgmma(gpu::AccumFragment (&c)[kCount],
                                           const gpu::OperandFragment& a, uint32_t address,
                                           int offset) {
  const uint64_t b = ptx::matrix_descriptor_swizzle_128b(address, offset);
  ptx::wgmma_m64k16_rs<T, 16 * kCount, kAccumulate, kTransB>(FlatAccumulators<kCount>{c}, a.pair,
                                                             b);
}

// Keeps the compiler from moving a use of fragments across a wgmma fence or wait.
__device__ __forceinline__ void FenceFragments(gpu::AccumFragment& fragment) {
#pragma unroll
  for (int i = 0; i < 8; ++i) ptx::fence_operand(fragment.at[i]);
}

__device__ __forceinline__ void FenceFragments(gpu::OperandFragment& fragment) {
#pragma unroll
  for (int i = 0; i < 4; ++i) ptx::fence_operand(fragment.pair[i]);
}

template <typename Fragments, int kCount>
__device__ __forceinline__ void FenceFragments(Fragments (&all)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) FenceFragments(all[i]);
}

// Comes between ordinary writes to `operands` and the wgmmas that use them.
template <typename... Operands>
__device__ __forceinline__ void WarpgroupArrive(Operands&... operands) {
  (FenceFragments(operands), ...);
  ptx::wgmma_fence();
}

// Waits for all but the newest kPending wgmma groups. `outputs` may be read after this.
template <int kPending, typename... Results>
__device__ __forceinline__ void WarpgroupWait(Results&... outputs) {
  ptx::wgmma_wait_group<kPending>();
  (FenceFragments(outputs), ...);
}

// scores[row, column] = dot(a[row], b[column]): Q K^T, or dO V^T, or their transposes.
template <typename T, int kNTiles>
__device__ __forceinline__ void IssueGemmQK(gpu::AccumFragment (&scores)[kNTiles],
                                            const gpu::OperandFragment (&a)[4], uint32_t columns) {
  IssueWgmma<T, false, false>(scores, a[0], columns, 0);
#pragma unroll
  for (int i = 1; i < 4; ++i) IssueWgmma<T, true, false>(scores, a[i], columns, 32 * i);
}

// acc[row] += probs[row, column] * b[column]: P V, or a backward GEMM of the same form.
template <typename T, int kNTiles>
__device__ __forceinline__ void IssueGemmPV(gpu::AccumFragment (&acc)[4],
                                            const gpu::OperandFragment (&probs)[kNTiles],
                                            uint32_t columns) {
#pragma unroll
  for (int c = 0; c < kNTiles; ++c) IssueWgmma<T, true, true>(acc, probs[c], columns, 16 * 128 * c);
}

// Makes the two consumer warpgroups take turns on the tensor cores, with named barriers 2 and 3.
struct PingPong {
  __device__ __forceinline__ void Wait() const { ptx::bar_sync<256>(2 + group); }
  __device__ __forceinline__ void Pass() const { ptx::bar_arrive<256>(3 - group); }

  int group;
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM90_GEMM_CUH_
