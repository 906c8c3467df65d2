// The TMA pipeline of the sm90 kernels: a ring of stages in shared memory, each with a full and an
// empty mbarrier. Every consumer warp goes through all the stages in order, one for each round of
// each step. The methods are named as in CUTLASS's PipelineTmaAsync.
#ifndef STILLVOX_KERNELS_ATTENTION_SM90_PIPELINE_CUH_
#define STILLVOX_KERNELS_ATTENTION_SM90_PIPELINE_CUH_

#include <cstdint>

#include "kernels/attention/sm90_mask.cuh"
#include "kernels/attention/sm90_tensor_map.cuh"
#include "kernels/attention/sm90_work_tile.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/ld_st.cuh"
#include "kernels/ptx/sync.cuh"
#include "kernels/ptx/tma.cuh"

namespace stillvox::kernels::attention {

// A position in the pipeline: a stage's index and its mbarrier phase.
template <typename Traits>
class PipelineStage {
 public:
  // With wgmma, a patch is loaded a step early, while its warp has no rows in the window.
  static constexpr int kLead = Traits::kUsesWgmma ? 1 : 0;

  __device__ __forceinline__ static int LoadCount(const WorkTile<Traits>& tile) {
    return (tile.StepsWithColumns().end - tile.Steps().begin + kLead) * tile.rounds;
  }

  // One thread calls this, and a block-wide barrier follows.
  __device__ __forceinline__ void InitBarriers() const {
    for (int i = 0; i < Traits::kStages; ++i) {
      ptx::mbarrier_init(Next(i).FullBarrier(), 1);
      ptx::mbarrier_init(Next(i).EmptyBarrier(), Traits::kWarps);
    }
    ptx::fence_proxy_async();
  }

  // The first time round, this waits on the phase before the first, which counts as complete.
  __device__ __forceinline__ void ProducerAcquire() const {
    ptx::mbarrier_wait_parity(EmptyBarrier(), phase_ ^ 1);
  }

  // Issues the work tile's `n`th load. One thread calls this, once the stage is empty.
  __device__ __forceinline__ void ProducerLoad(int n, const WorkTile<Traits>& tile,
                                               const LiveVoxels<Traits>& live,
                                               const TensorMaps<Traits>& maps) const {
    const int step = tile.Steps().begin - kLead + (n >> (tile.rounds / 2));
    const int round = n & (tile.rounds - 1);
    const int z = tile.PlaneStartingAt(step + kLead);
    const bool loads_rows = round == 0 && z >= 0 && live.HasRows(z);
    const bool loads_columns = tile.StepsWithColumns().contains(step) && live.HasColumns(step);
    ptx::mbarrier_arrive_expect_tx(
        FullBarrier(), (loads_columns ? 2 * Traits::kHaloBytes + Traits::kStatsBytes : 0) +
                           (loads_rows ? Traits::kRowOperands * Traits::kPatchBytes : 0));
#pragma unroll
    for (int i = 0; i < Traits::kRowOperands && loads_rows; ++i) {
      const TensorMap& operand = maps.rows[i];
      ptx::cp_async_bulk_tensor_5d_load(rows(i), operand.map,
                                        {0, tile.x, tile.y, z, tile.OuterCoordinate(operand)},
                                        FullBarrier());
    }
    if (!loads_columns) return;
    const int x = tile.halo_x + 8 * tile.HaloX(round);
    const int y = tile.halo_y + Traits::kHaloLines * tile.HaloY(round);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const TensorMap& operand = maps.columns[i];
      ptx::cp_async_bulk_tensor_5d_load(
          columns(i), operand.map, {0, x, y, tile.ColumnPlane(step), tile.OuterCoordinate(operand)},
          FullBarrier());
    }
    if constexpr (Traits::kStatsBytes > 0) {
      ptx::cp_async_bulk_tensor_5d_load(stats(), maps.stats.map,
                                        {x + Traits::kStatsShift, y, step, tile.head, tile.item},
                                        FullBarrier());
    }
  }

  // Each consumer warp calls these before and after it reads the stage.
  __device__ __forceinline__ void ConsumerWait() const {
    ptx::mbarrier_wait_parity(FullBarrier(), phase_);
  }

  __device__ __forceinline__ void ConsumerRelease() const {
    // Without the fence, the arrival can overtake the warp's loads, and TMA would overwrite their
    // data.
    if constexpr (Traits::kLoadsAtEveryStep) ptx::fence_proxy_async();
    __syncwarp();
    if (ptx::elect_sync()) ptx::mbarrier_arrive(EmptyBarrier());
  }

  // `count` must be less than the number of stages.
  __device__ __forceinline__ PipelineStage Next(int count = 1) const {
    PipelineStage next = *this;
    next.index_ += count;
    if (next.index_ >= Traits::kStages) {
      next.index_ -= Traits::kStages;
      next.phase_ ^= 1;
    }
    return next;
  }

  // Addresses in shared memory.
  __device__ __forceinline__ uint32_t base() const { return base_; }
  __device__ __forceinline__ uint32_t columns(int operand) const {
    return start() + operand * Traits::kHaloBytes;
  }
  __device__ __forceinline__ uint32_t rows(int operand) const {
    return start() + Traits::kRowsStart + operand * Traits::kPatchBytes;
  }
  __device__ __forceinline__ uint32_t stats() const { return start() + Traits::kStatsStart; }

 private:
  __device__ __forceinline__ uint32_t start() const {
    return base_ + Traits::kStageStart + index_ * Traits::kStageBytes;
  }
  __device__ __forceinline__ uint32_t FullBarrier() const {
    return base_ + Traits::kBarrierStart + 16 * index_;
  }
  __device__ __forceinline__ uint32_t EmptyBarrier() const { return FullBarrier() + 8; }

  uint32_t base_ = gpu::Uniform(ptx::cvta_to_shared(Sm90Shared()));
  int index_ = 0;
  int phase_ = 0;  // 0 or 1.
};

// The offset of a row's 16-byte vector in a box, under TMA's 128-byte or 64-byte swizzle.
template <typename Traits>
__device__ __forceinline__ unsigned Swizzled(unsigned row, unsigned vector) {
  return row * Traits::kRowBytes +
         16 * (vector ^ (Traits::kHeadSize == 64 ? row % 8 : row / 2 % 4));
}

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM90_PIPELINE_CUH_
