// Where one warp of a march is, and what a pass can do there.
#ifndef STILLVOX_KERNELS_ATTENTION_MARCH_WARP_CUH_
#define STILLVOX_KERNELS_ATTENTION_MARCH_WARP_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/attention/box_copy.cuh"
#include "kernels/attention/march_column.cuh"
#include "kernels/attention/march_logits.cuh"
#include "kernels/attention/march_mask.cuh"
#include "kernels/attention/march_ring.cuh"

namespace stillvox::kernels::attention {

template <typename S>
using Rows = PackedTile[S::kTiles];
template <typename S>
using Sums = FloatTile[S::kTiles];

template <typename Tile, int kCount, int kTiles>
__device__ __forceinline__ void Clear(Tile (&tiles)[kCount][kTiles]) {
#pragma unroll
  for (int i = 0; i < kCount * kTiles; ++i) tiles[i / kTiles][i % kTiles] = {};
}

// A barrier for the warps that compute.
template <typename S>
__device__ __forceinline__ void SyncMarch() {
  asm volatile("bar.sync 1, %0;" ::"n"(32 * S::kWarps) : "memory");
}

template <typename S>
class MarchWarp {
 public:
  using T = typename S::T;

  __device__ __forceinline__ MarchWarp(const Column<S>& column, const LiveVoxels<S>& live,
                                       const MarchArrays<S>& arrays, const void* bias,
                                       Stage<S>& stage, int index)
      : column(column),
        live(live),
        arrays(arrays),
        index(index),
        stage(stage),
        z(column.planes.begin + index),
        logits_(column, static_cast<const float*>(bias)) {
    if constexpr (!S::kInGroups) {
      lane_rows_[0] = Kept(Swizzled<S>(gpu::Across::row(), gpu::Across::piece()));
      lane_rows_[1] = Kept(Swizzled<S>(gpu::Down::row(), gpu::Down::piece()));
    }
  }

  // 16 channels of the owners that came with a stage. Those outside the volume are zeros.
  __device__ __forceinline__ static PackedTile OwnerTile(const Stage<S>& from, int array, int i) {
    const unsigned lane = Hidden(gpu::Lane());
    PackedTile tile;
    gpu::LoadMatrices<false>(tile.pair,
                             At(from.owners(array) + Swizzled<S>(lane % 16, 2 * i + lane / 16)));
    return tile;
  }

  // Takes the stage's owners. Skipped queries become zeros, so that they sway nothing in the warp.
  __device__ __forceinline__ void Take() {
#pragma unroll
    for (int i = 0; i < S::kProducts * S::kTiles; ++i)
      own[i / S::kTiles][i % S::kTiles] = OwnerTile(stage, i / S::kTiles, i % S::kTiles);
    // Stage::Leave says why.
    if constexpr (!S::kLoadsAtEveryStep) PublishWrites();
#pragma unroll
    for (int p = 0; p < 4 * S::kTiles; ++p) {
      if (live.IsSkipped(z, gpu::TileRow(p % 2))) own[0][p / 4].pair[p % 4] = 0;
    }
    // In place, or the compiler would make the zeros elsewhere and then copy them.
    const int zero = index / S::kWarps;
#pragma unroll
    for (int i = 0; i < 8 * S::kResults * S::kTiles; ++i) {
      asm("and.b32 %0, %0, %1;"
          : "+f"(sums[i / 8 / S::kTiles][i / 8 % S::kTiles].at[i % 8])
          : "r"(zero));
    }
  }

  // For warps on their own: dots[owner, partner] += own[owner] . partner's row
  __device__ __forceinline__ void AddDots(Dots<S>& dots, int array) const {
#pragma unroll
    for (int i = 0; i < S::kTiles; ++i) {
#pragma unroll
      for (int c = 0; c < S::kChunks; ++c)
        gpu::MultiplyAdd<T>(dots[c], own[array][i], PartnerTile<false>(array, c, i));
    }
  }

  __device__ __forceinline__ void MakeLogits(Dots<S>& dots) const {
    logits_.Make(dots, At(stage.base()), z_tap(), column.HaloY(round), column.HaloX(round));
    if (!live.HasDeadPartners(step)) return;
    const uint32_t bits = live.Partners(step);
#pragma unroll
    for (int bit = 0; bit < 2 * S::kHaloLines; ++bit) {
      ForEachHalf<S>(bit / 2, [&](int half, int line) {
        if ((bits >> bit & 1) == 0) PairOf<S>(dots, half, line)[bit % 2] = -INFINITY;
      });
    }
  }

  // For warps on their own: sums[owner] += weights[owner, partner] * partner's row
  __device__ __forceinline__ void Blend(const Weights<S> (&weights)[S::kResults]) {
    live.HasDeadPartners(step) ? BlendLive(weights, live.Partners(step)) : BlendLive(weights, ~0U);
  }

  // Where keys own: the QueryScalars of the lane's two partners in a line of the halo.
  __device__ __forceinline__ float4 ScalarsOf(int line) const {
    return *reinterpret_cast<const float4*>(At(stage.scalars()) + 64 * line + gpu::Lane() % 4 * 16);
  }

  // The warp's own room in shared memory, once the last results have left it.
  __device__ __forceinline__ uint32_t FreeScratch() const {
    WaitForStores();
    __syncwarp();
    return scratch();
  }

  // Rounds the sums into the scratch.
  __device__ __forceinline__ void PutResults() const {
    const uint32_t start = FreeScratch();
    const unsigned lane = Hidden(gpu::Lane());
#pragma unroll
    for (int i = 0; i < S::kResults * S::kTiles; ++i) {
      StoreMatrices(start + i / S::kTiles * S::kPatchBytes +
                        Swizzled<S>(lane % 16, i % S::kTiles * 2 + lane / 16),
                    gpu::Pack<T>(sums[i / S::kTiles][i % S::kTiles]).pair);
    }
  }

  // Leaves what has been put there to the copy engine.
  __device__ __forceinline__ void SendResults(int plane) const {
    PublishWrites();
    __syncwarp();
    if (IsElected()) {
#pragma unroll
      for (int r = 0; r < S::kResults; ++r) {
        const BoxArray& array = arrays.results[r];
        StoreBox(scratch() + r * S::kPatchBytes, array.map,
                 {0, column.x, column.y, plane, column.SlabOf(array)});
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ int z_tap() const { return column.TapAlongZ(z, step); }

  const Column<S>& column;
  const LiveVoxels<S>& live;
  const MarchArrays<S>& arrays;
  const int index;  // In the block.
  Stage<S>& stage;
  int step;
  int round = 0;
  int z;  // The plane of the warp's owners.
  Rows<S> own[S::kProducts] = {};
  Sums<S> sums[S::kResults] = {};

 private:
  __device__ __forceinline__ uint32_t scratch() const {
    return stage.base() + S::kScratchStart + index * S::kScratchBytes;
  }

  // Two lines of partners and 16 channels, as the second operand of a product.
  template <bool kTransposed>
  __device__ __forceinline__ PackedTile PartnerTile(int array, int chunk, int i) const {
    PackedTile tile;
    gpu::LoadMatrices<kTransposed>(tile.pair,
                                   At(stage.partners(0)) + (lane_rows_[kTransposed] ^ (32 * i)) +
                                       (array * S::kHaloBytes + 16 * chunk * S::kRowBytes));
    return tile;
  }

  __device__ __forceinline__ void BlendLive(const Weights<S> (&weights)[S::kResults],
                                            uint32_t live_bits) {
#pragma unroll
    for (int c = 0; c < S::kChunks; ++c) {
#pragma unroll
      for (int i = 0; i < S::kResults * S::kTiles; ++i) {
        const int r = i / S::kTiles;
        PackedTile rows = PartnerTile<true>(S::kFirstBlended + r, c, i % S::kTiles);
        // Zeros stand in for a dead key, because a weight of zero would not cancel a NaN.
#pragma unroll
        for (int p = 0; p < 4; ++p) {
          const uint32_t bits = live_bits >> (4 * c + p % 2 * 2);
          rows.pair[p] &= ((bits & 1) != 0 ? 0xffffU : 0) | ((bits & 2) != 0 ? 0xffff0000U : 0);
        }
        gpu::MultiplyAdd<T>(sums[r][i % S::kTiles], weights[r][c], rows);
      }
    }
  }

  const Logits<S> logits_;
  int lane_rows_[2];  // Where the lane points in a chunk, to load it as it is and transposed.
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_MARCH_WARP_CUH_
