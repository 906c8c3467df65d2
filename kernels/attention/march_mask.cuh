// What a key mask leaves of a column, read once into bits.
#ifndef STILLVOX_KERNELS_ATTENTION_MARCH_MASK_CUH_
#define STILLVOX_KERNELS_ATTENTION_MARCH_MASK_CUH_

#include <cstdint>

#include "kernels/attention/march_column.cuh"

namespace stillvox::kernels::attention {

// Without a mask, everything is live.
template <typename S, bool = S::kMasked>
struct LiveVoxels {
  __device__ __forceinline__ LiveVoxels(const AttentionInputs&, Column<S>&) {}
  __device__ __forceinline__ bool HasOwners(int) const { return true; }
  __device__ __forceinline__ bool HasPartners(int) const { return true; }
  __device__ __forceinline__ bool HasDeadPartners(int) const { return false; }
  __device__ __forceinline__ uint32_t Partners(int) const { return ~0U; }
  __device__ __forceinline__ bool IsSkipped(int, int) const { return false; }
};

// A lane's partners in a plane are two bits for each line of the halo.
template <typename S>
class LiveVoxels<S, true> {
 public:
  // Trims the column to the planes that have owners, which may be none.
  __device__ __forceinline__ LiveVoxels(const AttentionInputs& inputs, Column<S>& column)
      : skips_(inputs.skip_dead_queries), first_(gpu::Uniform(column.StepsWithPartners().begin)) {
    static_assert(S::kThreads >= 4 * S::kMaskedPlanes);
    const Voxel& extent = column.windows.extent;
    const auto inside = [&](int place) {
      return BitsIn({-column.halo_y, extent[1] - column.halo_y},
                    {-column.halo_x, extent[2] - column.halo_x}, place);
    };
    if (gpu::Warp() < 4 * S::kMaskedPlanes / 32) {
      const int z = first_ + threadIdx.x / 4;
      const int place = threadIdx.x % 4;
      const uint32_t wanted = column.StepsWithPartners().contains(z) ? inside(place) : 0;
      const uint8_t* corner = inputs.key_mask + int64_t{column.item} * column.windows.voxels() +
                              (int64_t{z} * extent[1] + column.halo_y) * extent[2] +
                              (column.halo_x + 2 * place);
      uint32_t live = 0;
      uint32_t bytes[2 * S::kHaloLines];
#pragma unroll
      for (int bit = 0; bit < 2 * S::kHaloLines; ++bit) {
        bytes[bit] =
            LoadIf((wanted >> bit & 1) != 0, corner + int64_t{bit / 2} * extent[2] + bit % 2, 0);
      }
#pragma unroll
      for (int bit = 0; bit < 2 * S::kHaloLines; ++bit) live += min(bytes[bit], 1) << bit;
      Words(first_)[threadIdx.x] = live;
    }
    __syncthreads();

    // Lane i looks at plane i.
    const uint4 words = reinterpret_cast<const uint4*>(Words(first_))[gpu::Lane()];
    const uint32_t live[4] = {words.x, words.y, words.z, words.w};
    bool any = false;
    bool any_dead = false;
    bool any_owner = !skips_;
#pragma unroll
    for (int place = 0; place < 4; ++place) {
      any |= live[place] != 0;
      any_dead |= live[place] != inside(place);
      any_owner |= (live[place] & BitsIn({S::kRadius, S::kRadius + S::kPatchLines},
                                         {S::kRadius, S::kRadius + S::kPatchWidth}, place)) != 0;
    }
    with_owners_ =
        __ballot_sync(gpu::kWholeWarp, any_owner && column.planes.contains(first_ + gpu::Lane()));
    with_dead_ = __ballot_sync(gpu::kWholeWarp, any_dead);
    const uint64_t window = (uint64_t{with_owners_} << S::kRadius) >> gpu::Lane();
    with_partners_ = __ballot_sync(gpu::kWholeWarp, any && window % (1U << S::kWindow) != 0);
    column.planes = {gpu::Uniform(first_ + max(__ffs(with_owners_) - 1, 0)),
                     gpu::Uniform(first_ + 32 - __clz(with_owners_))};
  }

  __device__ __forceinline__ bool HasOwners(int z) const { return Has(with_owners_, z); }
  __device__ __forceinline__ bool HasPartners(int step) const { return Has(with_partners_, step); }
  // Partners beyond a face do not count.
  __device__ __forceinline__ bool HasDeadPartners(int step) const { return Has(with_dead_, step); }
  __device__ __forceinline__ uint32_t Partners(int step) const {
    return Words(step)[gpu::Lane() % 4];
  }

  __device__ __forceinline__ bool IsSkipped(int z, int row) const {
    const int line = row / S::kPatchWidth + S::kRadius;
    const int place = row % S::kPatchWidth + S::kRadius;
    return skips_ && HasDeadPartners(z) && (Words(z)[place / 2] >> (2 * line + place % 2) & 1) == 0;
  }

 private:
  // For a place in a quad, the bits of the partners in these lines and columns of the halo.
  __device__ __forceinline__ static uint32_t BitsIn(Range lines, Range columns, int place) {
    const uint32_t pair = columns.contains(2 * place) + 2 * columns.contains(2 * place + 1);
    const uint32_t before_end = (1U << (2 * min(lines.end, S::kHaloLines))) - 1;
    return (pair * 0x55555555U) & before_end & (~0U << (2 * max(lines.begin, 0)));
  }

  __device__ __forceinline__ bool Has(uint32_t steps, int step) const {
    return (steps >> (step - first_) & 1) != 0;
  }

  __device__ __forceinline__ uint32_t* Words(int step) const {
    return reinterpret_cast<uint32_t*>(MarchShared() + S::kMaskStart) + 4 * (step - first_);
  }

  bool skips_;
  int first_;  // The plane of bit 0.
  uint32_t with_owners_;
  uint32_t with_partners_;
  uint32_t with_dead_;
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_MARCH_MASK_CUH_
