// A block's column of patches, and the order in which they meet their partners.
//
// At step s, the block meets the partners in plane s. Owners in plane z take part in a run of steps
// around z, and at most `window` planes take part in any step. Steps beyond a face meet nothing,
// with one exception: queries with shifted windows meet the planes that their window has moved to.
#ifndef STILLVOX_KERNELS_ATTENTION_MARCH_COLUMN_CUH_
#define STILLVOX_KERNELS_ATTENTION_MARCH_COLUMN_CUH_

#include <bit>
#include <cstdint>
#include <utility>

#include "kernels/attention/march_plan.cuh"
#include "kernels/attention/window.h"
#include "kernels/common/warp_tile.cuh"

namespace stillvox::kernels::attention {

__device__ __forceinline__ char* MarchShared() {
  extern __shared__ __align__(1024) char march_shared[];
  return march_shared;
}

// Hides a value, or the compiler would move what follows from it out of a rare branch.
__device__ __forceinline__ unsigned Hidden(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Keeps a value in a register, or the compiler would work it out again at every step.
__device__ __forceinline__ int Kept(int value) {
  return __shfl_sync(gpu::kWholeWarp, value, gpu::Lane());
}

// Loads and stores without a branch. One would keep the next load waiting, and make the compiler
// doubt that the warp's lanes agree on what follows.
__device__ __forceinline__ float LoadIf(bool wanted, const float* source, float otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.f32 %0, [%1]; }"
               : "+f"(otherwise)
               : "l"(source), "r"(int{wanted}));
  return otherwise;
}

__device__ __forceinline__ double LoadIf(bool wanted, const double* source, double otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.f64 %0, [%1]; }"
               : "+d"(otherwise)
               : "l"(source), "r"(int{wanted}));
  return otherwise;
}

__device__ __forceinline__ uint32_t LoadIf(bool wanted, const uint8_t* source, uint32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.u8 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(source), "r"(int{wanted}));
  return otherwise;
}

template <typename EightBytes>
__device__ __forceinline__ void StoreIf(bool wanted, EightBytes* target, EightBytes value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b64 [%0], %1; }" ::"l"(target),
               "l"(std::bit_cast<uint64_t>(value)), "r"(int{wanted})
               : "memory");
}

template <typename S>
struct Column {
  // share(value) is gpu::Uniform where a whole warp makes the column.
  template <typename Share>
  __device__ __forceinline__ Column(const MarchPlan& plan, unsigned number, Share share)
      : windows(plan.windows), heads(plan.heads), number(number) {
    const auto take = [&](unsigned base) { return std::exchange(number, number / base) % base; };
    head = share(take(heads));
    if constexpr (S::kHasRounds) {
      // The columns at the faces take longest, so they start first.
      const unsigned others = static_cast<unsigned>(plan.count) / heads / plan.columns[2];
      const int turn = number / others;
      number %= others;
      x = turn % 2 == 0 ? turn / 2 : plan.columns[2] - 1 - turn / 2;
    } else {
      x = take(plan.columns[2]);
    }
    x = share(x * S::kPatchWidth);
    y = share(take(plan.columns[1]) * S::kPatchLines);
    planes.begin = share(take(plan.columns[0]) * plan.depth);
    planes.end = min(planes.begin + plan.depth, windows.extent[0]);
    item = share(number);
    halo_y = y - S::kRadius;
    halo_x = x - S::kRadius;
    if constexpr (S::kShift) {
      const Range ys = AxisOf(1).template Partners<S::kOwner>(
          Range{y, min(y + S::kPatchLines, windows.extent[1])});
      const Range xs = AxisOf(2).template Partners<S::kOwner>(
          Range{x, min(x + S::kPatchWidth, windows.extent[2])});
      halo_y = share(ys.begin);
      halo_x = share(xs.begin - (S::kHasRounds ? (xs.begin + S::kScalarShift) % 2 : 0));
      if constexpr (S::kHasRounds) {
        halos_x = share(CeilDiv(xs.end - halo_x, 8));
        rounds = share(CeilDiv(ys.size(), S::kHaloLines) * halos_x);
      }
    }
  }

  __device__ __forceinline__ Axis AxisOf(int a) const {
    return {windows.extent[a], S::kWindow, S::kShift, windows.relative};
  }

  // Which of the halos along y and along x a round of a step meets.
  __device__ __forceinline__ int HaloY(int round) const {
    return S::kHasRounds ? round >> (halos_x - 1) : 0;
  }
  __device__ __forceinline__ int HaloX(int round) const {
    return S::kHasRounds ? round & (halos_x - 1) : 0;
  }

  // The keys that all the shifted windows at a face see start a step apart, and end a step apart.
  __device__ __forceinline__ Range StepsOf(int z) const {
    const bool early = S::kHasRounds && z < S::kWindow;
    const bool late = S::kHasRounds && z >= windows.extent[0] - S::kWindow;
    return {z - (early ? 2 : 1) * S::kRadius, z + (late ? 2 : 1) * S::kRadius + 1};
  }

  // The plane whose steps begin with this one, or -1.
  __device__ __forceinline__ int PlaneStartingAt(int step) const {
    const int z = step + (S::kHasRounds && step <= 0 ? 2 : 1) * S::kRadius;
    return planes.contains(z) && StepsOf(z).begin == step ? z : -1;
  }

  __device__ __forceinline__ Range Steps() const {
    return {StepsOf(planes.begin).begin, StepsOf(planes.end - 1).end};
  }

  __device__ __forceinline__ Range StepsWithPartners() const {
    const Range all = Steps();
    return kWraps ? all : Range{max(all.begin, 0), min(all.end, windows.extent[0])};
  }

  __device__ __forceinline__ int PartnerPlane(int step) const {
    if (!kWraps) return step;
    return step < 0 ? step + S::kWindow : step < windows.extent[0] ? step : step - S::kWindow;
  }

  __device__ __forceinline__ int TapAlongZ(int z, int step) const {
    return AxisOf(0).template Tap<S::kOwner>(z, PartnerPlane(step));
  }

  // The owner in a row of the patch in plane z.
  __device__ __forceinline__ Voxel OwnerAt(int z, unsigned row) const {
    row = Hidden(row);
    return {z, y + static_cast<int>(row / S::kPatchWidth),
            x + static_cast<int>(row % S::kPatchWidth)};
  }

  __device__ __forceinline__ bool Exists(const Voxel& owner) const {
    return (owner[1] < windows.extent[1]) & (owner[2] < windows.extent[2]);
  }

  // In a (batch, heads, z, y, pitch) array.
  __device__ __forceinline__ int64_t IndexOf(const Voxel& voxel, unsigned pitch) const {
    const unsigned line = voxel[0] * windows.extent[1] + voxel[1];
    const unsigned volume = windows.extent[0] * windows.extent[1] * pitch;
    return uint64_t{static_cast<unsigned>(item * heads + head)} * volume +
           (line * pitch + voxel[2]);
  }

  __device__ __forceinline__ int SlabOf(const BoxArray& array) const {
    return item * array.item_step + head * array.head_step;
  }

  static constexpr bool kWraps = S::kShift && S::kOwner == Owner::kQuery;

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

#endif  // STILLVOX_KERNELS_ATTENTION_MARCH_COLUMN_CUH_
