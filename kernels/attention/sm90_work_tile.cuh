// A block's work tile, which is a stack of patches along z, and the schedule of its mainloop.
//
// Step s loads the halo in plane s. The rows in plane z are active for a run of steps around z, and
// at most `window` planes are active in any step. Steps beyond a face have no columns, with one
// exception: queries with shifted windows use them for the planes that their window has moved to.
// If a step's columns do not fit in one halo, the step has 2 or 4 rounds, with a halo each.
#ifndef STILLVOX_KERNELS_ATTENTION_SM90_WORK_TILE_CUH_
#define STILLVOX_KERNELS_ATTENTION_SM90_WORK_TILE_CUH_

#include <cstdint>
#include <utility>

#include "kernels/attention/sm90_plan.cuh"
#include "kernels/attention/window.h"
#include "kernels/common/fragment.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/compiler_fence.cuh"

namespace stillvox::kernels::attention {

__device__ __forceinline__ char* Sm90Shared() {
  extern __shared__ __align__(1024) char sm90_shared[];
  return sm90_shared;
}

template <typename Traits>
struct WorkTile {
  // Decodes work tile `number`. uniform(value) is gpu::Uniform where a whole warp calls this, and
  // the identity in the producer thread.
  template <typename MakeUniform>
  __device__ __forceinline__ WorkTile(const Sm90Plan& plan, unsigned number, MakeUniform uniform)
      : windows(plan.windows), heads(plan.heads), number(number) {
    const auto take = [&](unsigned base) { return std::exchange(number, number / base) % base; };
    head = uniform(take(heads));
    if constexpr (Traits::kHasRounds) {
      // The work tiles at the faces take longest, so they are scheduled first.
      const unsigned others = static_cast<unsigned>(plan.count) / heads / plan.tiles[2];
      const int turn = number / others;
      number %= others;
      x = turn % 2 == 0 ? turn / 2 : plan.tiles[2] - 1 - turn / 2;
    } else {
      x = take(plan.tiles[2]);
    }
    x = uniform(x * Traits::kPatchWidth);
    y = uniform(take(plan.tiles[1]) * Traits::kPatchLines);
    planes.begin = uniform(take(plan.tiles[0]) * plan.depth);
    planes.end = min(planes.begin + plan.depth, windows.extent[0]);
    item = uniform(number);
    halo_y = y - Traits::kRadius;
    halo_x = x - Traits::kRadius;
    if constexpr (Traits::kShift) {
      const Range ys = AxisOf(1).template Columns<Traits::kRowType>(
          Range{y, min(y + Traits::kPatchLines, windows.extent[1])});
      const Range xs = AxisOf(2).template Columns<Traits::kRowType>(
          Range{x, min(x + Traits::kPatchWidth, windows.extent[2])});
      halo_y = uniform(ys.begin);
      halo_x = uniform(xs.begin - (Traits::kHasRounds ? (xs.begin + Traits::kStatsShift) % 2 : 0));
      if constexpr (Traits::kHasRounds) {
        halos_x = uniform(CeilDiv(xs.end - halo_x, 8));
        rounds = uniform(CeilDiv(ys.size(), Traits::kHaloLines) * halos_x);
      }
    }
  }

  __device__ __forceinline__ Axis AxisOf(int a) const {
    return {windows.extent[a], Traits::kWindow, Traits::kShift, windows.relative};
  }

  // Which of the halos along y and along x a round loads.
  __device__ __forceinline__ int HaloY(int round) const {
    return Traits::kHasRounds ? round >> (halos_x - 1) : 0;
  }
  __device__ __forceinline__ int HaloX(int round) const {
    return Traits::kHasRounds ? round & (halos_x - 1) : 0;
  }

  // The steps in which plane z is active. With shifted windows, a key near a face is seen from
  // further away. Even so, no two planes begin in the same step, or end in the same step.
  __device__ __forceinline__ Range StepsOf(int z) const {
    const bool early = Traits::kHasRounds && z < Traits::kWindow;
    const bool late = Traits::kHasRounds && z >= windows.extent[0] - Traits::kWindow;
    return {z - (early ? 2 : 1) * Traits::kRadius, z + (late ? 2 : 1) * Traits::kRadius + 1};
  }

  // The plane whose steps begin with this one, or -1.
  __device__ __forceinline__ int PlaneStartingAt(int step) const {
    const int z = step + (Traits::kHasRounds && step <= 0 ? 2 : 1) * Traits::kRadius;
    return planes.contains(z) && StepsOf(z).begin == step ? z : -1;
  }

  __device__ __forceinline__ Range Steps() const {
    return {StepsOf(planes.begin).begin, StepsOf(planes.end - 1).end};
  }

  __device__ __forceinline__ Range StepsWithColumns() const {
    const Range all = Steps();
    return kWraps ? all : Range{max(all.begin, 0), min(all.end, windows.extent[0])};
  }

  __device__ __forceinline__ int ColumnPlane(int step) const {
    if (!kWraps) return step;
    return step < 0                   ? step + Traits::kWindow
           : step < windows.extent[0] ? step
                                      : step - Traits::kWindow;
  }

  __device__ __forceinline__ int TapAlongZ(int z, int step) const {
    return AxisOf(0).template Tap<Traits::kRowType>(z, ColumnPlane(step));
  }

  // The voxel of a row of the patch in plane z.
  __device__ __forceinline__ Voxel RowVoxel(int z, unsigned row) const {
    row = ptx::opaque(row);
    return {z, y + static_cast<int>(row / Traits::kPatchWidth),
            x + static_cast<int>(row % Traits::kPatchWidth)};
  }

  __device__ __forceinline__ bool Exists(const Voxel& voxel) const {
    return (voxel[1] < windows.extent[1]) & (voxel[2] < windows.extent[2]);
  }

  // In a (batch, heads, z, y, pitch) array.
  __device__ __forceinline__ int64_t IndexOf(const Voxel& voxel, unsigned pitch) const {
    const unsigned line = voxel[0] * windows.extent[1] + voxel[1];
    const unsigned volume = windows.extent[0] * windows.extent[1] * pitch;
    return uint64_t{static_cast<unsigned>(item * heads + head)} * volume +
           (line * pitch + voxel[2]);
  }

  __device__ __forceinline__ int OuterCoordinate(const TensorMap& array) const {
    return item * array.item_step + head * array.head_step;
  }

  static constexpr bool kWraps = Traits::kShift && Traits::kRowType == RowType::kQuery;

  const Windows& windows;
  const int heads;
  const unsigned number;
  int item;
  int head;
  Range planes;
  int y;
  int x;
  int halo_y;
  int halo_x;
  int halos_x = 1;
  int rounds = 1;
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM90_WORK_TILE_CUH_
