// The stages of shared memory through which a column's planes pass. One thread fills them with the
// copy engine, and every other warp goes through them in the same order.
#ifndef STILLVOX_KERNELS_ATTENTION_MARCH_RING_CUH_
#define STILLVOX_KERNELS_ATTENTION_MARCH_RING_CUH_

#include <cstdint>

#include "kernels/attention/box_copy.cuh"
#include "kernels/attention/march_column.cuh"
#include "kernels/attention/march_mask.cuh"

namespace stillvox::kernels::attention {

template <typename S>
class Ring {
 public:
  // In warpgroups, owners come a step early and leave a step late, while their warp is idle.
  static constexpr int kMargin = S::kInGroups ? 1 : 0;

  // By one thread, before a barrier.
  __device__ __forceinline__ void Init() const {
    for (int stage = 0; stage < S::kStages; ++stage) {
      Full(stage).Init(1);
      Free(stage).Init(S::kWarps);
    }
    PublishWrites();
  }

  // By one thread, to the end of the column.
  __device__ __forceinline__ void Fill(const Column<S>& column, const LiveVoxels<S>& live,
                                       const MarchArrays<S>& arrays) {
    const Range steps = column.Steps();
    const Range met = column.StepsWithPartners();
#pragma unroll 1
    for (int step = steps.begin - kMargin; step < steps.end + kMargin; ++step) {
      const bool meets = met.contains(step) && live.HasPartners(step);
      const int z = column.PlaneStartingAt(step + kMargin);
#pragma unroll 1
      for (int round = 0; round < (meets ? column.rounds : 1); ++round, Advance()) {
        const bool takes = round == 0 && z >= 0 && live.HasOwners(z);
        const Barrier full = Full(stage_);
        // At first this asks about the use before the barrier's first, which counts as over.
        Free(stage_).Wait(parity_ ^ 1);
        full.ArriveAndExpect((meets ? 2 * S::kHaloBytes + S::kScalarBytes : 0) +
                             (takes ? S::kOwnArrays * S::kPatchBytes : 0));
#pragma unroll
        for (int i = 0; i < S::kOwnArrays && takes; ++i) {
          const BoxArray& array = arrays.owners[i];
          LoadBox(stage() + S::kOwnStart + i * S::kPatchBytes, array.map,
                  {0, column.x, column.y, z, column.SlabOf(array)}, full);
        }
        if (!meets) continue;
        const int x = column.halo_x + 8 * column.HaloX(round);
        const int y = column.halo_y + S::kHaloLines * column.HaloY(round);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const BoxArray& array = arrays.partners[i];
          LoadBox(stage() + i * S::kHaloBytes, array.map,
                  {0, x, y, column.PartnerPlane(step), column.SlabOf(array)}, full);
        }
        if constexpr (S::kScalarBytes > 0) {
          LoadBox(stage() + S::kScalarStart, arrays.scalars.map,
                  {x + S::kScalarShift, y, step, column.head, column.item}, full);
        }
      }
    }
  }

  // A warp waits for the stage, reads it, and leaves it for the next.
  __device__ __forceinline__ void Wait() const { Full(stage_).Wait(parity_); }

  __device__ __forceinline__ void Leave() {
    __syncwarp();
    if (IsElected()) Free(stage_).Arrive();
    Advance();
  }

  // Addresses in shared memory.
  __device__ __forceinline__ uint32_t base() const { return base_; }
  __device__ __forceinline__ uint32_t stage() const {
    return base_ + S::kStageStart + stage_ * S::kStageBytes;
  }

 private:
  __device__ __forceinline__ Barrier Full(int stage) const {
    return {base_ + S::kBarrierStart + 16 * stage};
  }
  __device__ __forceinline__ Barrier Free(int stage) const { return {Full(stage).address + 8}; }

  __device__ __forceinline__ void Advance() {
    if (++stage_ < S::kStages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  const uint32_t base_ = gpu::Uniform(gpu::SharedAddress(MarchShared()));
  int stage_ = 0;
  int parity_ = 0;
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_MARCH_RING_CUH_
