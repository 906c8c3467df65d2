// The stages of shared memory through which a column's planes pass. The copy engine fills them, and
// every warp that computes goes through them in the same order: one for each round of each step.
#ifndef STILLVOX_KERNELS_ATTENTION_MARCH_RING_CUH_
#define STILLVOX_KERNELS_ATTENTION_MARCH_RING_CUH_

#include <cstdint>

#include "kernels/attention/box_copy.cuh"
#include "kernels/attention/march_column.cuh"
#include "kernels/attention/march_mask.cuh"

namespace stillvox::kernels::attention {

// A place in the ring.
template <typename S>
class Stage {
 public:
  // In warpgroups, owners come a step early, while their warp is idle.
  static constexpr int kLead = S::kInGroups ? 1 : 0;

  __device__ __forceinline__ static int CountFor(const Column<S>& column) {
    return (column.StepsWithPartners().end - column.Steps().begin + kLead) * column.rounds;
  }

  // By one thread, before a barrier.
  __device__ __forceinline__ void InitRing() const {
    for (int i = 0; i < S::kStages; ++i) {
      Next(i).Full().Init(1);
      Next(i).Free().Init(S::kWarps);
    }
    PublishWrites();
  }

  // On the first lap this asks about the use before the barrier's first, which counts as over.
  __device__ __forceinline__ void WaitUntilFree() const { Free().Wait(lap_ ^ 1); }

  // By one thread, once the stage is free: asks for the column's `n`th load.
  __device__ __forceinline__ void Fill(int n, const Column<S>& column, const LiveVoxels<S>& live,
                                       const MarchArrays<S>& arrays) const {
    const int step = column.Steps().begin - kLead + (n >> (column.rounds / 2));
    const int round = n & (column.rounds - 1);
    const int z = column.PlaneStartingAt(step + kLead);
    const bool takes = round == 0 && z >= 0 && live.HasOwners(z);
    const bool meets = column.StepsWithPartners().contains(step) && live.HasPartners(step);
    Full().ArriveAndExpect((meets ? 2 * S::kHaloBytes + S::kScalarBytes : 0) +
                           (takes ? S::kOwnArrays * S::kPatchBytes : 0));
#pragma unroll
    for (int i = 0; i < S::kOwnArrays && takes; ++i) {
      const BoxArray& array = arrays.owners[i];
      LoadBox(owners(i), array.map, {0, column.x, column.y, z, column.SlabOf(array)}, Full());
    }
    if (!meets) return;
    const int x = column.halo_x + 8 * column.HaloX(round);
    const int y = column.halo_y + S::kHaloLines * column.HaloY(round);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const BoxArray& array = arrays.partners[i];
      LoadBox(partners(i), array.map, {0, x, y, column.PartnerPlane(step), column.SlabOf(array)},
              Full());
    }
    if constexpr (S::kScalarBytes > 0) {
      LoadBox(scalars(), arrays.scalars.map,
              {x + S::kScalarShift, y, step, column.head, column.item}, Full());
    }
  }

  // By each warp that computes, before and after it reads the stage.
  __device__ __forceinline__ void Enter() const { Full().Wait(lap_); }

  __device__ __forceinline__ void Leave() const {
    // An arrival can overtake the warp's reads, and the copy engine would then replace their data.
    if constexpr (S::kLoadsAtEveryStep) PublishWrites();
    __syncwarp();
    if (IsElected()) Free().Arrive();
  }

  // `count` must be less than the number of stages.
  __device__ __forceinline__ Stage Next(int count = 1) const {
    Stage next = *this;
    next.index_ += count;
    if (next.index_ >= S::kStages) {
      next.index_ -= S::kStages;
      next.lap_ ^= 1;
    }
    return next;
  }

  // Addresses in shared memory.
  __device__ __forceinline__ uint32_t base() const { return base_; }
  __device__ __forceinline__ uint32_t partners(int array) const {
    return start() + array * S::kHaloBytes;
  }
  __device__ __forceinline__ uint32_t owners(int array) const {
    return start() + S::kOwnStart + array * S::kPatchBytes;
  }
  __device__ __forceinline__ uint32_t scalars() const { return start() + S::kScalarStart; }

 private:
  __device__ __forceinline__ uint32_t start() const {
    return base_ + S::kStageStart + index_ * S::kStageBytes;
  }
  __device__ __forceinline__ Barrier Full() const {
    return {base_ + S::kBarrierStart + 16 * index_};
  }
  __device__ __forceinline__ Barrier Free() const { return {Full().address + 8}; }

  uint32_t base_ = gpu::Uniform(gpu::SharedAddress(MarchShared()));
  int index_ = 0;
  int lap_ = 0;  // Even or odd.
};

// Where a 16-byte piece of a row is in a box.
template <typename S>
__device__ __forceinline__ unsigned Swizzled(unsigned row, unsigned piece) {
  return row * S::kRowBytes + 16 * (piece ^ (S::kSize == 64 ? row % 8 : row / 2 % 4));
}

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_MARCH_RING_CUH_
