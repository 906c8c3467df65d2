// A consumer warp of the sm90 kernels: its registers, its mma.sync GEMMs and its epilogue.
#ifndef STILLVOX_KERNELS_ATTENTION_SM90_CONSUMER_CUH_
#define STILLVOX_KERNELS_ATTENTION_SM90_CONSUMER_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/attention/sm90_logits.cuh"
#include "kernels/attention/sm90_mask.cuh"
#include "kernels/attention/sm90_pipeline.cuh"
#include "kernels/attention/sm90_tensor_map.cuh"
#include "kernels/attention/sm90_work_tile.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/compiler_fence.cuh"
#include "kernels/ptx/ld_st.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/sync.cuh"
#include "kernels/ptx/tma.cuh"

namespace stillvox::kernels::attention {

template <typename Traits>
using RowFragments = OperandFragment[Traits::kHeadFragments];
template <typename Traits>
using Accumulators = AccumFragment[Traits::kHeadFragments];

template <typename Fragment, int kCount, int kHeadFragments>
__device__ __forceinline__ void Clear(Fragment (&fragments)[kCount][kHeadFragments]) {
#pragma unroll
  for (int i = 0; i < kCount * kHeadFragments; ++i)
    fragments[i / kHeadFragments][i % kHeadFragments] = {};
}

// A named barrier for the consumer warps.
template <typename Traits>
__device__ __forceinline__ void SyncConsumers() {
  ptx::bar_sync<32 * Traits::kWarps, 1>();
}

template <typename Traits>
class Consumer {
 public:
  using T = typename Traits::T;

  __device__ __forceinline__ Consumer(const WorkTile<Traits>& tile, const LiveVoxels<Traits>& live,
                                      const TensorMaps<Traits>& maps, const void* bias,
                                      PipelineStage<Traits>& stage, int index)
      : tile(tile),
        live(live),
        maps(maps),
        index(index),
        stage(stage),
        z(tile.planes.begin + index),
        logits_(tile, static_cast<const float*>(bias)) {
    if constexpr (!Traits::kUsesWgmma) {
      lane_rows_[0] =
          gpu::KeepInRegister(Swizzled<Traits>(gpu::LdmatrixB::row(), gpu::LdmatrixB::vector()));
      lane_rows_[1] =
          gpu::KeepInRegister(Swizzled<Traits>(gpu::LdmatrixA::row(), gpu::LdmatrixA::vector()));
    }
  }

  // 16 channels of the patch in a stage, as an A operand. Rows outside the volume are zeros.
  __device__ __forceinline__ static OperandFragment LoadRowFragment(
      const PipelineStage<Traits>& from, int operand, int i) {
    const unsigned lane = ptx::opaque(gpu::LaneIndex());
    OperandFragment fragment;
    ptx::ldmatrix_x4<false>(
        fragment.pair,
        ptx::cvta_shared(from.rows(operand) + Swizzled<Traits>(lane % 16, 2 * i + lane / 16)));
    return fragment;
  }

  // Loads the stage's patch and clears the accumulators. Skipped queries become zeros, so that they
  // cannot affect the warp's votes in the softmax.
  __device__ __forceinline__ void LoadRows() {
#pragma unroll
    for (int i = 0; i < Traits::kScoreGemms * Traits::kHeadFragments; ++i)
      row_fragments[i / Traits::kHeadFragments][i % Traits::kHeadFragments] =
          LoadRowFragment(stage, i / Traits::kHeadFragments, i % Traits::kHeadFragments);
    // ConsumerRelease says why this fence is needed.
    if constexpr (!Traits::kLoadsAtEveryStep) ptx::fence_proxy_async();
#pragma unroll
    for (int p = 0; p < 4 * Traits::kHeadFragments; ++p) {
      if (live.IsSkipped(z, gpu::FragmentRow(p % 2))) row_fragments[0][p / 4].pair[p % 4] = 0;
    }
    // Cleared in place, or the compiler would put the zeros in other registers and then copy them.
    const int zero = index / Traits::kWarps;
#pragma unroll
    for (int i = 0; i < 8 * Traits::kOutputs * Traits::kHeadFragments; ++i) {
      ptx::and_b32(acc[i / 8 / Traits::kHeadFragments][i / 8 % Traits::kHeadFragments].at[i % 8],
                   zero);
    }
  }

  // With mma.sync: scores[row, column] += dot(a[row], b[column]).
  __device__ __forceinline__ void GemmQK(Scores<Traits>& scores, int operand) const {
#pragma unroll
    for (int i = 0; i < Traits::kHeadFragments; ++i) {
#pragma unroll
      for (int c = 0; c < Traits::kNTiles; ++c)
        gpu::Mma16x16<T>(scores[c], row_fragments[operand][i],
                         LoadColumnFragment<false>(operand, c, i));
    }
  }

  __device__ __forceinline__ void MakeLogits(Scores<Traits>& scores) const {
    logits_.Make(scores, ptx::cvta_shared(stage.base()), z_tap(), tile.HaloY(round),
                 tile.HaloX(round));
    if (!live.HasDeadColumns(step)) return;
    const uint32_t bits = live.Columns(step);
#pragma unroll
    for (int bit = 0; bit < 2 * Traits::kHaloLines; ++bit) {
      ForEachHalf<Traits>(bit / 2, [&](int half, int line) {
        if ((bits >> bit & 1) == 0) PairOf<Traits>(scores, half, line)[bit % 2] = -INFINITY;
      });
    }
  }

  // With mma.sync: acc[row] += probs[row, column] * b[column].
  __device__ __forceinline__ void GemmPV(const Probs<Traits> (&probs)[Traits::kOutputs]) {
    live.HasDeadColumns(step) ? GemmPVMasked(probs, live.Columns(step)) : GemmPVMasked(probs, ~0U);
  }

  // For dK/dV: the SoftmaxStats of the lane's two queries in a line of the halo.
  __device__ __forceinline__ float4 StatsOf(int line) const {
    return *reinterpret_cast<const float4*>(ptx::cvta_shared(stage.stats()) + 64 * line +
                                            gpu::LaneIndex() % 4 * 16);
  }

  // Returns the warp's scratch in shared memory, once the last TMA store has read it.
  __device__ __forceinline__ uint32_t AcquireScratch() const {
    ptx::cp_async_bulk_wait_group_read();
    __syncwarp();
    return scratch();
  }

  // The epilogue's first half: rounds the accumulators and writes them to the scratch.
  __device__ __forceinline__ void WriteAccumulatorsToSmem() const {
    const uint32_t start = AcquireScratch();
    const unsigned lane = ptx::opaque(gpu::LaneIndex());
#pragma unroll
    for (int i = 0; i < Traits::kOutputs * Traits::kHeadFragments; ++i) {
      ptx::stmatrix_x4(
          start + i / Traits::kHeadFragments * Traits::kPatchBytes +
              Swizzled<Traits>(lane % 16, i % Traits::kHeadFragments * 2 + lane / 16),
          gpu::Pack<T>(acc[i / Traits::kHeadFragments][i % Traits::kHeadFragments]).pair);
    }
  }

  // Its second half: stores the scratch to the patch in `plane`.
  __device__ __forceinline__ void IssueTmaStore(int plane) const {
    ptx::fence_proxy_async();
    __syncwarp();
    if (ptx::elect_sync()) {
#pragma unroll
      for (int r = 0; r < Traits::kOutputs; ++r) {
        const TensorMap& operand = maps.outputs[r];
        ptx::cp_async_bulk_tensor_5d_store(
            scratch() + r * Traits::kPatchBytes, operand.map,
            {0, tile.x, tile.y, plane, tile.OuterCoordinate(operand)});
        ptx::cp_async_bulk_commit_group();
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ int z_tap() const { return tile.TapAlongZ(z, step); }

  const WorkTile<Traits>& tile;
  const LiveVoxels<Traits>& live;
  const TensorMaps<Traits>& maps;
  const int index;  // In the block.
  PipelineStage<Traits>& stage;
  int step;
  int round = 0;
  int z;  // The plane of the warp's patch.
  RowFragments<Traits> row_fragments[Traits::kScoreGemms] = {};
  Accumulators<Traits> acc[Traits::kOutputs] = {};

 private:
  __device__ __forceinline__ uint32_t scratch() const {
    return stage.base() + Traits::kScratchStart + index * Traits::kScratchBytes;
  }

  // 16 channels of an N tile, as a B operand.
  template <bool kTransposed>
  __device__ __forceinline__ OperandFragment LoadColumnFragment(int operand, int n_tile,
                                                                int i) const {
    OperandFragment fragment;
    ptx::ldmatrix_x4<kTransposed>(
        fragment.pair, ptx::cvta_shared(stage.columns(0)) + (lane_rows_[kTransposed] ^ (32 * i)) +
                           (operand * Traits::kHaloBytes + 16 * n_tile * Traits::kRowBytes));
    return fragment;
  }

  __device__ __forceinline__ void GemmPVMasked(const Probs<Traits> (&probs)[Traits::kOutputs],
                                               uint32_t live_bits) {
#pragma unroll
    for (int c = 0; c < Traits::kNTiles; ++c) {
#pragma unroll
      for (int i = 0; i < Traits::kOutputs * Traits::kHeadFragments; ++i) {
        const int r = i / Traits::kHeadFragments;
        OperandFragment b =
            LoadColumnFragment<true>(Traits::kFirstPVOperand + r, c, i % Traits::kHeadFragments);
        // Zeros stand in for a dead key, because a probability of zero would not cancel a NaN.
#pragma unroll
        for (int p = 0; p < 4; ++p) {
          const uint32_t bits = live_bits >> (4 * c + p % 2 * 2);
          b.pair[p] &= ((bits & 1) != 0 ? 0xffffU : 0) | ((bits & 2) != 0 ? 0xffff0000U : 0);
        }
        gpu::Mma16x16<T>(acc[r][i % Traits::kHeadFragments], probs[r][c], b);
      }
    }
  }

  const Logits<Traits> logits_;
  int lane_rows_[2];  // The lane's ldmatrix offsets in an N tile: without and with transposition.
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM90_CONSUMER_CUH_
