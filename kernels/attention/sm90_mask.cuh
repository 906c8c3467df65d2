// The part of the key mask that a work tile sees, read once into bits.
#ifndef STILLVOX_KERNELS_ATTENTION_SM90_MASK_CUH_
#define STILLVOX_KERNELS_ATTENTION_SM90_MASK_CUH_

#include <cstdint>

#include "kernels/attention/sm90_work_tile.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/ld_st.cuh"

namespace stillvox::kernels::attention {

// Without a mask, everything is live.
template <typename Traits, bool = Traits::kMasked>
struct LiveVoxels {
  __device__ __forceinline__ LiveVoxels(const AttentionInputs&, WorkTile<Traits>&) {}
  __device__ __forceinline__ bool HasRows(int) const { return true; }
  __device__ __forceinline__ bool HasColumns(int) const { return true; }
  __device__ __forceinline__ bool HasDeadColumns(int) const { return false; }
  __device__ __forceinline__ uint32_t Columns(int) const { return ~0U; }
  __device__ __forceinline__ bool IsSkipped(int, int) const { return false; }
};

// In each plane, a lane has two bits for each line of the halo: one for each of its columns.
template <typename Traits>
class LiveVoxels<Traits, true> {
 public:
  // Trims the work tile to the planes that have rows to compute, which may be none.
  __device__ __forceinline__ LiveVoxels(const AttentionInputs& inputs, WorkTile<Traits>& tile)
      : skips_(inputs.skip_dead_queries), first_(gpu::Uniform(tile.StepsWithColumns().begin)) {
    static_assert(Traits::kThreads >= 4 * Traits::kMaskedPlanes);
    const Voxel& extent = tile.windows.extent;
    const auto inside = [&](int quad_lane) {
      return BitsIn({-tile.halo_y, extent[1] - tile.halo_y},
                    {-tile.halo_x, extent[2] - tile.halo_x}, quad_lane);
    };
    if (gpu::WarpIndex() < 4 * Traits::kMaskedPlanes / 32) {
      const int z = first_ + threadIdx.x / 4;
      const int quad_lane = threadIdx.x % 4;
      const uint32_t wanted = tile.StepsWithColumns().contains(z) ? inside(quad_lane) : 0;
      const uint8_t* corner = inputs.key_mask + int64_t{tile.item} * tile.windows.voxels() +
                              (int64_t{z} * extent[1] + tile.halo_y) * extent[2] +
                              (tile.halo_x + 2 * quad_lane);
      uint32_t live = 0;
      uint32_t bytes[2 * Traits::kHaloLines];
#pragma unroll
      for (int bit = 0; bit < 2 * Traits::kHaloLines; ++bit) {
        bytes[bit] = ptx::ld_global_nc_if((wanted >> bit & 1) != 0,
                                          corner + int64_t{bit / 2} * extent[2] + bit % 2, 0);
      }
#pragma unroll
      for (int bit = 0; bit < 2 * Traits::kHaloLines; ++bit) live += min(bytes[bit], 1) << bit;
      Words(first_)[threadIdx.x] = live;
    }
    __syncthreads();

    // Lane i looks at plane i.
    const uint4 words = reinterpret_cast<const uint4*>(Words(first_))[gpu::LaneIndex()];
    const uint32_t live[4] = {words.x, words.y, words.z, words.w};
    bool any = false;
    bool any_dead = false;
    bool any_row = !skips_;
#pragma unroll
    for (int quad_lane = 0; quad_lane < 4; ++quad_lane) {
      any |= live[quad_lane] != 0;
      any_dead |= live[quad_lane] != inside(quad_lane);
      any_row |= (live[quad_lane] & BitsIn({Traits::kRadius, Traits::kRadius + Traits::kPatchLines},
                                           {Traits::kRadius, Traits::kRadius + Traits::kPatchWidth},
                                           quad_lane)) != 0;
    }
    with_rows_ =
        __ballot_sync(gpu::kFullMask, any_row && tile.planes.contains(first_ + gpu::LaneIndex()));
    with_dead_ = __ballot_sync(gpu::kFullMask, any_dead);
    const uint64_t window = (uint64_t{with_rows_} << Traits::kRadius) >> gpu::LaneIndex();
    with_columns_ = __ballot_sync(gpu::kFullMask, any && window % (1U << Traits::kWindow) != 0);
    tile.planes = {gpu::Uniform(first_ + max(__ffs(with_rows_) - 1, 0)),
                   gpu::Uniform(first_ + 32 - __clz(with_rows_))};
  }

  __device__ __forceinline__ bool HasRows(int z) const { return Has(with_rows_, z); }
  __device__ __forceinline__ bool HasColumns(int step) const { return Has(with_columns_, step); }
  // Columns beyond a face do not count as dead.
  __device__ __forceinline__ bool HasDeadColumns(int step) const { return Has(with_dead_, step); }
  __device__ __forceinline__ uint32_t Columns(int step) const {
    return Words(step)[gpu::LaneIndex() % 4];
  }

  __device__ __forceinline__ bool IsSkipped(int z, int row) const {
    const int line = row / Traits::kPatchWidth + Traits::kRadius;
    const int quad_lane = row % Traits::kPatchWidth + Traits::kRadius;
    return skips_ && HasDeadColumns(z) &&
           (Words(z)[quad_lane / 2] >> (2 * line + quad_lane % 2) & 1) == 0;
  }

 private:
  // For a lane of a quad, the bits of its columns that lie within these ranges of y and x.
  __device__ __forceinline__ static uint32_t BitsIn(Range lines, Range xs, int quad_lane) {
    const uint32_t pair = xs.contains(2 * quad_lane) + 2 * xs.contains(2 * quad_lane + 1);
    const uint32_t before_end = (1U << (2 * min(lines.end, Traits::kHaloLines))) - 1;
    return (pair * 0x55555555U) & before_end & (~0U << (2 * max(lines.begin, 0)));
  }

  __device__ __forceinline__ bool Has(uint32_t steps, int step) const {
    return (steps >> (step - first_) & 1) != 0;
  }

  __device__ __forceinline__ uint32_t* Words(int step) const {
    return reinterpret_cast<uint32_t*>(Sm90Shared() + Traits::kMaskStart) + 4 * (step - first_);
  }

  bool skips_;
  int first_;  // The plane of bit 0.
  uint32_t with_rows_;
  uint32_t with_columns_;
  uint32_t with_dead_;
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM90_MASK_CUH_
