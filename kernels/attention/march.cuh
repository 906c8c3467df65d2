// The loop that the three passes share on Hopper, for the usual windows and head sizes.
//
// A block marches along a column of one head, one patch wide. The copy engine brings each plane of
// partners once, and each warp holds the patch in one of the planes that see it. When a warp's
// owners have met their last partners, it stores them and takes the next that no warp holds.
//
// With a window of 5, five warps multiply on their own. With a window of 7, eight warps multiply in
// two warpgroups, and the one whose plane is out of the window adds zeros while it changes owners.
#ifndef STILLVOX_KERNELS_ATTENTION_MARCH_CUH_
#define STILLVOX_KERNELS_ATTENTION_MARCH_CUH_

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/attention/box_copy.cuh"
#include "kernels/attention/march_column.cuh"
#include "kernels/attention/march_logits.cuh"
#include "kernels/attention/march_mask.cuh"
#include "kernels/attention/march_ring.cuh"
#include "kernels/attention/warpgroup.cuh"

namespace stillvox::kernels::attention {

template <typename S>
using Rows = PackedTile[S::kTiles];
template <typename S>
using Sums = FloatTile[S::kTiles];

template <typename Tile, int kTiles>
__device__ __forceinline__ void Clear(Tile (&tiles)[kTiles]) {
#pragma unroll
  for (int i = 0; i < kTiles; ++i) tiles[i] = {};
}

// A barrier for the warps that compute.
template <typename S>
__device__ __forceinline__ void SyncMarch() {
  asm volatile("bar.sync 1, %0;" ::"n"(32 * S::kWarps) : "memory");
}

// One warp's part.
template <typename S>
class March {
 public:
  using T = typename S::T;

  // Calls compute(march) in the warps that compute.
  template <typename Compute>
  __device__ __forceinline__ static void Start(const MarchArrays<S>& arrays, const MarchPlan& plan,
                                               const AttentionInputs& inputs, Compute&& compute) {
    Column<S> column(plan);
    const LiveVoxels<S> live(inputs, column);
    if (S::kMasked && column.planes.size() == 0) return;
    Ring<S> ring;
    const int warp = gpu::Warp();
    if (warp == S::kWarps && IsElected()) ring.Init();
    __syncthreads();
    if (warp >= S::kWarps) {
      if constexpr (S::kInGroups) asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
      if (warp == S::kWarps && IsElected()) ring.Fill(column, live, arrays);
    } else {
      if constexpr (S::kInGroups) asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
      March march(column, live, ring, arrays, static_cast<const float*>(inputs.bias), warp);
      compute(march);
      WaitForStores();
    }
  }

  // Calls take() when new owners have come, meet(active, idle) at each step with partners, and
  // store() after the owners' last. meet() must multiply and blend even unless `active`, and then
  // call idle() in between.
  template <typename Take, typename Meet, typename Store>
  __device__ __forceinline__ void Run(Take&& take, Meet&& meet, Store&& store) {
    SyncMarch<S>();
    if constexpr (S::kInGroups) {
      RunInGroups(take, meet, store);
    } else {
      RunAlone(take, meet, store);
    }
  }

  // The new owners' rows. Those outside the volume, and skipped queries, are zeros.
  __device__ __forceinline__ void Take(Rows<S>& rows, int array) const {
    const unsigned lane = Hidden(gpu::Lane());
#pragma unroll
    for (int i = 0; i < S::kTiles; ++i) {
      gpu::LoadMatrices<false>(rows[i].pair, InStage(S::kOwnStart + array * S::kPatchBytes +
                                                     Swizzled(lane % 16, 2 * i + lane / 16)));
    }
#pragma unroll
    for (int p = 0; p < 4 * S::kTiles; ++p) {
      if (live_.IsSkipped(z, lane / 4 + p % 2 * 8)) rows[p / 4].pair[p % 4] = 0;
    }
  }

  // dots[owner, partner] = own[owner] . partner's row, from k or q, and then from v or d_out.
  template <int kCount>
  __device__ __forceinline__ void Multiply(Dots<S> (&dots)[kCount], Rows<S> (&own)[kCount]) {
    if constexpr (S::kInGroups) {
      if (warp_ >= 4 && !started_) turns_.Wait();
      started_ = true;
      BeginProducts(own);
#pragma unroll
      for (int a = 0; a < kCount; ++a)
        StartDots<T>(dots[a], own[a], ring_.stage() + a * S::kHaloBytes);
      turns_.Pass();
      FinishProducts(dots);
    } else {
#pragma unroll
      for (int a = 0; a < kCount; ++a) {
        Clear(dots[a]);
        AddDots(dots[a], own[a], a);
      }
    }
  }

  // Only for warps on their own.
  __device__ __forceinline__ void AddDots(Dots<S>& dots, const Rows<S>& own, int array) const {
#pragma unroll
    for (int i = 0; i < S::kTiles; ++i) {
#pragma unroll
      for (int c = 0; c < S::kChunks; ++c)
        gpu::MultiplyAdd<T>(dots[c], own[i], PartnerTile<false>(array, c, i));
    }
  }

  __device__ __forceinline__ void MakeLogits(Dots<S>& dots) const {
    logits_.Make(dots, At(ring_.base()), z_tap(), column.HaloY(round_), column.HaloX(round_));
    if (!live_.HasDeadPartners(step_)) return;
    const uint32_t live = live_.Partners(step_);
#pragma unroll
    for (int bit = 0; bit < 2 * S::kHaloLines; ++bit) {
      ForEachHalf<S>(bit / 2, [&](int half, int line) {
        if ((live >> bit & 1) == 0) PairOf<S>(dots, half, line)[bit % 2] = -INFINITY;
      });
    }
  }

  // sums[owner] += weights[owner, partner] * partner's row, from the array `first` and the next.
  template <int kCount>
  __device__ __forceinline__ void Blend(Sums<S> (&sums)[kCount], Weights<S> (&weights)[kCount],
                                        int first) const {
    if constexpr (S::kInGroups) {
      Pin(weights);
      turns_.Wait();
      BeginProducts(sums);
#pragma unroll
      for (int a = 0; a < kCount; ++a)
        StartBlend<T>(sums[a], weights[a], ring_.stage() + (first + a) * S::kHaloBytes);
      FinishProducts(sums);
    } else if (live_.HasDeadPartners(step_)) {
      BlendAlone(sums, weights, first, live_.Partners(step_));
    } else {
      BlendAlone(sums, weights, first, ~0U);
    }
  }

  // Where keys own: the QueryScalars of the lane's two partners in a line of the halo.
  __device__ __forceinline__ float4 ScalarsOf(int line) const {
    return *reinterpret_cast<const float4*>(
        InStage(S::kScalarStart + 64 * line + gpu::Lane() % 4 * 16));
  }

  // The warp's own room in shared memory, once the last results have left it.
  __device__ __forceinline__ uint32_t Scratch() const {
    WaitForStores();
    __syncwarp();
    return ring_.base() + S::kScratchStart + warp_ * S::kScratchBytes;
  }

  // Rounds the results, and leaves them to the copy engine.
  __device__ __forceinline__ void Store(const Sums<S> (&sums)[S::kResults]) const {
    const uint32_t scratch = Scratch();
    const unsigned lane = Hidden(gpu::Lane());
#pragma unroll
    for (int i = 0; i < S::kResults * S::kTiles; ++i) {
      StoreMatrices(scratch + i / S::kTiles * S::kPatchBytes +
                        Swizzled(lane % 16, i % S::kTiles * 2 + lane / 16),
                    gpu::Pack<T>(sums[i / S::kTiles][i % S::kTiles]).pair);
    }
    PublishWrites();
    __syncwarp();
    if (!IsElected()) return;
#pragma unroll
    for (int r = 0; r < S::kResults; ++r) {
      const BoxArray& array = arrays_.results[r];
      StoreBox(scratch + r * S::kPatchBytes, array.map,
               {0, column.x, column.y, z, column.SlabOf(array)});
    }
  }

  __device__ __forceinline__ int z_tap() const { return column.TapAlongZ(z, step_); }

  const Column<S>& column;
  int z;  // The plane of the warp's owners.

 private:
  __device__ __forceinline__ March(const Column<S>& column, const LiveVoxels<S>& live,
                                   const Ring<S>& ring, const MarchArrays<S>& arrays,
                                   const float* bias, int warp)
      : column(column),
        z(column.planes.begin + warp),
        live_(live),
        ring_(ring),
        arrays_(arrays),
        logits_(column, bias),
        warp_(warp),
        turns_{warp / 4} {
    if constexpr (!S::kInGroups) {
      lane_rows_[0] = Kept(Swizzled(gpu::Across::row(), gpu::Across::piece()));
      lane_rows_[1] = Kept(Swizzled(gpu::Down::row(), gpu::Down::piece()));
    }
  }

  template <typename Take, typename Meet, typename Store>
  __device__ __forceinline__ void RunAlone(Take& take, Meet& meet, Store& store) {
    const Range met = column.StepsWithPartners();
    const auto pass_until = [&](int end) {
#pragma unroll 1
      for (; step_ < end; ++step_) {
#pragma unroll 1
        for (int round = 0; round < (met.contains(step_) ? column.rounds : 1); ++round) {
          ring_.Wait();
          ring_.Leave();
        }
      }
    };
    step_ = column.Steps().begin;
#pragma unroll 1
    for (; z < column.planes.end; z += S::kWarps) {
      if (!live_.HasOwners(z)) continue;
      const Range steps = column.StepsOf(z);
      pass_until(steps.begin);
      ring_.Wait();
      take();
      pass_until(met.begin);
#pragma unroll 1
      for (const int end = min(steps.end, met.end); step_ < end; ++step_) {
#pragma unroll 1
        for (round_ = 0; round_ < column.rounds; ++round_) {
          ring_.Wait();
          if (live_.HasPartners(step_)) meet(true, [] {});
          ring_.Leave();
        }
      }
      store();
    }
    pass_until(column.Steps().end);
  }

  template <typename Take, typename Meet, typename Store>
  __device__ __forceinline__ void RunInGroups(Take& take, Meet& meet, Store& store) {
    const Range all = column.Steps();
    const Range met = {gpu::Uniform(column.StepsWithPartners().begin),
                       gpu::Uniform(column.StepsWithPartners().end)};
    const auto steps_of = [&](int plane) {
      return plane < column.planes.end ? column.StepsOf(plane) : Range{all.end + 2, all.end + 2};
    };
    Range steps = steps_of(z);
    const auto change = [&] {
      if (round_ > 0) return;
      if (step_ == steps.end) {
        store();
        z += S::kWarps;
        steps = steps_of(z);
      }
      if (step_ + 1 == steps.begin) take();
    };
    const auto pass_until = [&](int end) {
#pragma unroll 1
      for (round_ = 0; step_ < end; ++step_) {
        ring_.Wait();
        change();
        ring_.Leave();
      }
    };
    step_ = all.begin - 1;
    pass_until(met.begin);
#pragma unroll 1
    for (; step_ < met.end; ++step_) {
#pragma unroll 1
      for (round_ = 0; round_ < column.rounds; ++round_) {
        ring_.Wait();
        meet(steps.contains(step_), change);
        ring_.Leave();
      }
    }
    if (warp_ < 4) turns_.Pass();
    pass_until(all.end + 1);
  }

  // Where a 16-byte piece of a row is in a box.
  __device__ __forceinline__ static unsigned Swizzled(unsigned row, unsigned piece) {
    return row * S::kRowBytes + 16 * (piece ^ (S::kSize == 64 ? row % 8 : row / 2 % 4));
  }

  __device__ __forceinline__ const char* InStage(int offset) const {
    return At(ring_.stage()) + offset;
  }

  // Two lines of partners and 16 channels, as a warp's second operand.
  template <bool kTransposed>
  __device__ __forceinline__ PackedTile PartnerTile(int array, int chunk, int i) const {
    PackedTile tile;
    gpu::LoadMatrices<kTransposed>(tile.pair,
                                   InStage(lane_rows_[kTransposed] ^ (32 * i)) +
                                       (array * S::kHaloBytes + 16 * chunk * S::kRowBytes));
    return tile;
  }

  template <int kCount>
  __device__ __forceinline__ void BlendAlone(Sums<S> (&sums)[kCount], Weights<S> (&weights)[kCount],
                                             int first, uint32_t live) const {
#pragma unroll
    for (int c = 0; c < S::kChunks; ++c) {
#pragma unroll
      for (int i = 0; i < kCount * S::kTiles; ++i) {
        PackedTile rows = PartnerTile<true>(first + i / S::kTiles, c, i % S::kTiles);
        // Zeros stand in for a dead key, because a weight of zero would not cancel a NaN.
#pragma unroll
        for (int p = 0; p < 4; ++p) {
          const uint32_t bits = live >> (4 * c + p % 2 * 2);
          rows.pair[p] &= ((bits & 1) != 0 ? 0xffffU : 0) | ((bits & 2) != 0 ? 0xffff0000U : 0);
        }
        gpu::MultiplyAdd<T>(sums[i / S::kTiles][i % S::kTiles], weights[i / S::kTiles][c], rows);
      }
    }
  }

  const LiveVoxels<S>& live_;
  Ring<S> ring_;
  const MarchArrays<S>& arrays_;
  const Logits<S> logits_;
  const int warp_;
  const Turns turns_;
  int lane_rows_[2];  // Where the lane points in a chunk, to load it as it is and transposed.
  int step_;
  int round_ = 0;
  bool started_ = false;
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_MARCH_CUH_
