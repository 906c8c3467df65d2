// Sums a work tile's dS by tap to give a partial bias gradient, in a fixed order and without
// atomics.
#ifndef STILLVOX_KERNELS_ATTENTION_SM90_BIAS_GRADIENT_CUH_
#define STILLVOX_KERNELS_ATTENTION_SM90_BIAS_GRADIENT_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/attention/sm90_consumer.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/compiler_fence.cuh"
#include "kernels/ptx/ld_st.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/mma.cuh"

namespace stillvox::kernels::attention {

template <typename Traits>
__device__ __forceinline__ float* ClearedTotals() {
  auto* totals = reinterpret_cast<float4*>(Sm90Shared() + Traits::kTotalsStart);
#pragma unroll
  for (int first = 0; first < Traits::kTotalsBytes / 16; first += 32 * Traits::kWarps) {
    if (first + threadIdx.x < Traits::kTotalsBytes / 16) totals[first + threadIdx.x] = {};
  }
  return reinterpret_cast<float*>(totals);
}

// Writes total(tap) as the work tile's partial sum.
template <typename Traits, typename Total>
__device__ __forceinline__ void StorePartial(const WorkTile<Traits>& tile, float* partials,
                                             Total&& total) {
  const int taps = tile.windows.tap_count();
  SyncConsumers<Traits>();
#pragma unroll 1
  for (int first = 0; first < taps; first += 32 * Traits::kWarps) {
    const int i = first + ptx::opaque(threadIdx.x);
    const float sum = total(tile.windows.TapAt(min(i, taps - 1)));
    if (i < taps) partials[int64_t{tile.number} * taps + i] = sum;
  }
}

// For cut windows on wgmma. A lane's elements of dS have the same y and x taps at every step, and a
// warpgroup's warps have different z taps. So each warpgroup accumulates dS in shared memory in the
// fragments' own layout, and sorts it by tap only at the end.
template <typename Traits>
class BiasGradientInPlace {
 public:
  __device__ __forceinline__ explicit BiasGradientInPlace(const WorkTile<Traits>&)
      : totals_(ClearedTotals<Traits>()) {}

  struct Totals {
    float4 at[Traits::kSeenLines / 2];
  };

  // Separate from Add, because shared loads are slow while the other warpgroup's wgmmas run.
  __device__ __forceinline__ Totals Fetch(const Consumer<Traits>& warp) const {
    Totals totals;
#pragma unroll
    for (int i = 0; i < Traits::kSeenLines / 2; ++i) totals.at[i] = PlaneOf(warp)[32 * i];
    return totals;
  }

  __device__ __forceinline__ void Add(const Consumer<Traits>& warp, const Totals& totals,
                                      Scores<Traits>& d_scores, Probs<Traits>&) const {
#pragma unroll
    for (int i = 0; i < Traits::kSeenLines / 2; ++i) {
      const auto both = [&](int e) {
        return PairOf<Traits>(d_scores, 0, 2 * i + e / 2)[e % 2] +
               PairOf<Traits>(d_scores, 1, 2 * i + e / 2)[e % 2];
      };
      const float4 sum = totals.at[i];
      PlaneOf(warp)[32 * i] = {sum.x + both(0), sum.y + both(1), sum.z + both(2), sum.w + both(3)};
    }
  }

  __device__ __forceinline__ void Store(const WorkTile<Traits>& tile, float* partials) const {
    StorePartial(tile, partials, [&](const Voxel& tap) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int row = i % 8;
        const int line = row / Traits::kPatchWidth + tap[1];
        const int x = row % Traits::kPatchWidth + tap[2];
        sum += totals_[(i / 8 * Traits::kWindow + tap[0]) * kPlane +
                       (line / 2 * 32 + 4 * row + x / 2) * 4 + line % 2 * 2 + x % 2];
      }
      return sum;
    });
  }

 private:
  static constexpr int kPlane = Traits::kSeenLines * 64;

  __device__ __forceinline__ float4* PlaneOf(const Consumer<Traits>& warp) const {
    return reinterpret_cast<float4*>(totals_ +
                                     (warp.index / 4 * Traits::kWindow + warp.z_tap()) * kPlane) +
           gpu::LaneIndex();
  }

  float* const totals_;
};

// For any windows. A warp stores dS with stmatrix, and loads each query's lines back as the K
// dimension of an MMA. Its A operand is a selector of ones and zeros that sends each line to its y
// tap. The warp's totals are (z tap, y tap, x tap minus the work tile's least).
template <typename Traits>
class BiasGradientByMma {
 public:
  using T = typename Traits::T;

  __device__ __forceinline__ explicit BiasGradientByMma(const WorkTile<Traits>& tile)
      : totals_(ClearedTotals<Traits>()) {
    const int lane = gpu::LaneIndex();
    const Axis ys = tile.AxisOf(1);
    const int query_y = tile.y + lane % Traits::kPatchLines;
    first_line_ = WindowStart(ys, query_y) - tile.halo_y + lane / Traits::kPatchLines;
    float rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int k = 2 * (lane % 4) + i;
      rows[i] = lane / 4 - k / Traits::kPatchLines - FirstTap(ys, tile.y + k % Traits::kPatchLines);
    }
    rows_ = ptx::cvt_rn_x2<T>(rows[0], rows[1]);
  }

  __device__ __forceinline__ int Fetch(const Consumer<Traits>&) const { return 0; }

  __device__ __forceinline__ void Add(const Consumer<Traits>& warp, int, Scores<Traits>&,
                                      Probs<Traits>& d_scores) const {
    constexpr int kK = Traits::kWindow * Traits::kPatchLines;
    constexpr int kLoads = CeilDiv(kK, 32);
    const WorkTile<Traits>& tile = warp.tile;
    const int lane = gpu::LaneIndex();
    const uint32_t scratch = warp.AcquireScratch();
#pragma unroll
    for (int c = 0; c < Traits::kNTiles; ++c) {
      ptx::stmatrix_x4(scratch + ScratchOffset(2 * c + lane / 16, lane % 16 / Traits::kPatchWidth,
                                               lane % Traits::kPatchWidth),
                       d_scores[c].pair);
    }
    __syncwarp();
    auto* plane = reinterpret_cast<float2*>(totals_ + (warp.index * Traits::kTaps + warp.z_tap()) *
                                                          Traits::kTaps * 8);
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < kLoads * Traits::kPatchWidth; ++i) {
      const int load = i / Traits::kPatchWidth;
      const int x = i % Traits::kPatchWidth;
      const int line = min(first_line_ + load * 32 / Traits::kPatchLines, Traits::kHaloLines - 1);
      uint32_t lines[4];
      ptx::ldmatrix_x4<true>(
          lines, ptx::cvta_shared(scratch + ScratchOffset(line, lane % Traits::kPatchLines, x)));
      // Columns that wrap round in the shuffle are outside the window, so they are zeros.
      const int turn = tile.AxisOf(2).TapOrigin(tile.x + x) + LeastTapAlongX(tile) - tile.halo_x;
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        if (32 * load + 8 * m < kK)
          lines[m] = __shfl_sync(gpu::kFullMask, lines[m], lane + 4 * turn);
      }
#pragma unroll
      for (int m = 0; m < 4; m += 2) {
        const int k = 32 * load + 8 * m;
        ptx::mma_m16n8k16<T>(sums[m / 2],
                             {SelectorPair(k, 0), SelectorPair(k, 8), SelectorPair(k + 8, 0),
                              SelectorPair(k + 8, 8)},
                             lines[m], lines[m + 1]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (gpu::FragmentRow(half) >= Traits::kTaps) continue;
      float2& total = plane[32 * half + lane];
      total = {total.x + (sums[0][2 * half] + sums[1][2 * half]),
               total.y + (sums[0][2 * half + 1] + sums[1][2 * half + 1])};
    }
  }

  __device__ __forceinline__ void Store(const WorkTile<Traits>& tile, float* partials) const {
    StorePartial(tile, partials, [&](const Voxel& tap) {
      const unsigned x = tap[2] - LeastTapAlongX(tile);
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < Traits::kWarps; ++warp) {
        sum += totals_[((warp * Traits::kTaps + tap[0]) * Traits::kTaps + tap[1]) * 8 + x % 8];
      }
      return x < 8 ? sum : 0;
    });
  }

 private:
  __device__ __forceinline__ static int WindowStart(const Axis& axis, int query) {
    return Traits::kShift ? axis.Columns<RowType::kQuery>(query).begin : query - Traits::kRadius;
  }

  __device__ __forceinline__ static int FirstTap(const Axis& axis, int query) {
    return WindowStart(axis, query) - axis.TapOrigin(query);
  }

  // Taps decrease as the query's x grows, so the last query has the least.
  __device__ __forceinline__ static int LeastTapAlongX(const WorkTile<Traits>& tile) {
    return FirstTap(tile.AxisOf(2), min(tile.x + Traits::kPatchWidth, tile.windows.extent[2]) - 1);
  }

  // Where a query's dS for one line is. The swizzle puts neighbours along y in different banks.
  __device__ __forceinline__ static unsigned ScratchOffset(unsigned line, unsigned y, unsigned x) {
    return 16 * (16 * line + ((x * Traits::kPatchLines + y) ^
                              (Traits::kPatchLines == 8 ? 4 * x : x / 2 * 2 ^ line % 2 * 4)));
  }

  // The lane's pair of the selector, in the 8x8 matrix that starts at `k` and `row`.
  __device__ __forceinline__ uint32_t SelectorPair(int k, int row) const {
    if (row >= Traits::kTaps ||
        k + 2 * (gpu::LaneIndex() % 4) >= Traits::kWindow * Traits::kPatchLines)
      return 0;
    const float wanted = k / Traits::kPatchLines - row;
    return ptx::set_eq_x2<T>(rows_, ptx::cvt_rn_x2<T>(wanted, wanted));
  }

  float* const totals_;
  int first_line_;  // The line whose address the lane gives to ldmatrix.
  uint32_t rows_;   // For the lane's pair, its selector row minus its y tap in the first matrix.
};

template <typename Traits>
using BiasGradient = std::conditional_t<Traits::kSumsInPlace, BiasGradientInPlace<Traits>,
                                        BiasGradientByMma<Traits>>;

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM90_BIAS_GRADIENT_CUH_
