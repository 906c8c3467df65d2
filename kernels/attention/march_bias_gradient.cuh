// Sums a column's slopes by tap, in a fixed order and without atomics.
#ifndef STILLVOX_KERNELS_ATTENTION_MARCH_BIAS_GRADIENT_CUH_
#define STILLVOX_KERNELS_ATTENTION_MARCH_BIAS_GRADIENT_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/attention/march_warp.cuh"

namespace stillvox::kernels::attention {

template <typename S>
__device__ __forceinline__ float* ClearedTotals() {
  auto* totals = reinterpret_cast<float4*>(MarchShared() + S::kTotalsStart);
#pragma unroll
  for (int first = 0; first < S::kTotalsBytes / 16; first += 32 * S::kWarps) {
    if (first + threadIdx.x < S::kTotalsBytes / 16) totals[first + threadIdx.x] = {};
  }
  return reinterpret_cast<float*>(totals);
}

// Writes total(tap) as the column's share.
template <typename S, typename Total>
__device__ __forceinline__ void StoreShare(const Column<S>& column, float* shares, Total&& total) {
  const int taps = column.windows.tap_count();
  SyncMarch<S>();
#pragma unroll 1
  for (int first = 0; first < taps; first += 32 * S::kWarps) {
    const int i = first + Hidden(threadIdx.x);
    const float sum = total(column.windows.TapAt(min(i, taps - 1)));
    if (i < taps) shares[int64_t{column.number} * taps + i] = sum;
  }
}

// For cut windows in warpgroups. A lane's elements have the same y and x taps at every step, and a
// group's warps have different z taps. So each group just adds them up where they lie.
template <typename S>
class SumsInPlace {
 public:
  __device__ __forceinline__ explicit SumsInPlace(const Column<S>&) : totals_(ClearedTotals<S>()) {}

  struct Totals {
    float4 at[S::kSeenLines / 2];
  };

  // Apart from Add, because loads are slow while the other group multiplies.
  __device__ __forceinline__ Totals Fetch(const MarchWarp<S>& warp) const {
    Totals totals;
#pragma unroll
    for (int i = 0; i < S::kSeenLines / 2; ++i) totals.at[i] = PlaneOf(warp)[32 * i];
    return totals;
  }

  __device__ __forceinline__ void Add(const MarchWarp<S>& warp, const Totals& totals,
                                      Dots<S>& slopes, Weights<S>&) const {
#pragma unroll
    for (int i = 0; i < S::kSeenLines / 2; ++i) {
      const auto both = [&](int e) {
        return PairOf<S>(slopes, 0, 2 * i + e / 2)[e % 2] +
               PairOf<S>(slopes, 1, 2 * i + e / 2)[e % 2];
      };
      const float4 sum = totals.at[i];
      PlaneOf(warp)[32 * i] = {sum.x + both(0), sum.y + both(1), sum.z + both(2), sum.w + both(3)};
    }
  }

  __device__ __forceinline__ void Store(const Column<S>& column, float* shares) const {
    StoreShare(column, shares, [&](const Voxel& tap) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int row = i % 8;
        const int line = row / S::kPatchWidth + tap[1];
        const int x = row % S::kPatchWidth + tap[2];
        sum += totals_[(i / 8 * S::kWindow + tap[0]) * kPlane +
                       (line / 2 * 32 + 4 * row + x / 2) * 4 + line % 2 * 2 + x % 2];
      }
      return sum;
    });
  }

 private:
  static constexpr int kPlane = S::kSeenLines * 64;

  __device__ __forceinline__ float4* PlaneOf(const MarchWarp<S>& warp) const {
    return reinterpret_cast<float4*>(totals_ +
                                     (warp.index / 4 * S::kWindow + warp.z_tap()) * kPlane) +
           gpu::Lane();
  }

  float* const totals_;
};

// For any windows. A warp stores its slopes, and loads each query's window of lines back as the
// depth of a product. A matrix of ones and zeros then sends each line to its y tap. The warp's
// totals are (z tap, y tap, x tap less the column's least).
template <typename S>
class SumsByProduct {
 public:
  using T = typename S::T;

  __device__ __forceinline__ explicit SumsByProduct(const Column<S>& column)
      : totals_(ClearedTotals<S>()) {
    const int lane = gpu::Lane();
    const Axis ys = column.AxisOf(1);
    const int own_y = column.y + lane % S::kPatchLines;
    first_line_ = WindowStart(ys, own_y) - column.halo_y + lane / S::kPatchLines;
    float rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int depth = 2 * (lane % 4) + i;
      rows[i] = lane / 4 - depth / S::kPatchLines - FirstTap(ys, column.y + depth % S::kPatchLines);
    }
    rows_ = gpu::PackPair<T>(rows[0], rows[1]);
  }

  __device__ __forceinline__ int Fetch(const MarchWarp<S>&) const { return 0; }

  __device__ __forceinline__ void Add(const MarchWarp<S>& warp, int, Dots<S>&,
                                      Weights<S>& slopes) const {
    constexpr int kDepth = S::kWindow * S::kPatchLines;
    constexpr int kLoads = CeilDiv(kDepth, 32);
    const Column<S>& column = warp.column;
    const int lane = gpu::Lane();
    const uint32_t scratch = warp.FreeScratch();
#pragma unroll
    for (int c = 0; c < S::kChunks; ++c) {
      StoreMatrices(
          scratch + Place(2 * c + lane / 16, lane % 16 / S::kPatchWidth, lane % S::kPatchWidth),
          slopes[c].pair);
    }
    __syncwarp();
    auto* plane =
        reinterpret_cast<float2*>(totals_ + (warp.index * S::kTaps + warp.z_tap()) * S::kTaps * 8);
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < kLoads * S::kPatchWidth; ++i) {
      const int load = i / S::kPatchWidth;
      const int x = i % S::kPatchWidth;
      const int line = min(first_line_ + load * 32 / S::kPatchLines, S::kHaloLines - 1);
      uint32_t lines[4];
      gpu::LoadMatrices<true>(lines, At(scratch + Place(line, lane % S::kPatchLines, x)));
      // Columns that go round the end are outside the window, and so zeros.
      const int turn =
          column.AxisOf(2).TapOrigin(column.x + x) + LeastTapAlongX(column) - column.halo_x;
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        if (32 * load + 8 * m < kDepth)
          lines[m] = __shfl_sync(gpu::kWholeWarp, lines[m], lane + 4 * turn);
      }
#pragma unroll
      for (int m = 0; m < 4; m += 2) {
        const int depth = 32 * load + 8 * m;
        gpu::Mma<T>(sums[m / 2],
                    {Picks(depth, 0), Picks(depth, 8), Picks(depth + 8, 0), Picks(depth + 8, 8)},
                    lines[m], lines[m + 1]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (gpu::TileRow(half) >= S::kTaps) continue;
      float2& total = plane[32 * half + lane];
      total = {total.x + (sums[0][2 * half] + sums[1][2 * half]),
               total.y + (sums[0][2 * half + 1] + sums[1][2 * half + 1])};
    }
  }

  __device__ __forceinline__ void Store(const Column<S>& column, float* shares) const {
    StoreShare(column, shares, [&](const Voxel& tap) {
      const unsigned x = tap[2] - LeastTapAlongX(column);
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < S::kWarps; ++warp) {
        sum += totals_[((warp * S::kTaps + tap[0]) * S::kTaps + tap[1]) * 8 + x % 8];
      }
      return x < 8 ? sum : 0;
    });
  }

 private:
  __device__ __forceinline__ static int WindowStart(const Axis& axis, int query) {
    return S::kShift ? axis.Partners<Owner::kQuery>(query).begin : query - S::kRadius;
  }

  __device__ __forceinline__ static int FirstTap(const Axis& axis, int query) {
    return WindowStart(axis, query) - axis.TapOrigin(query);
  }

  // Taps fall as the query moves on.
  __device__ __forceinline__ static int LeastTapAlongX(const Column<S>& column) {
    return FirstTap(column.AxisOf(2), min(column.x + S::kPatchWidth, column.windows.extent[2]) - 1);
  }

  // Of a query's slopes for one line in the scratch. Neighbours along y fall in different banks.
  __device__ __forceinline__ static unsigned Place(unsigned line, unsigned y, unsigned x) {
    return 16 * (16 * line + ((x * S::kPatchLines + y) ^
                              (S::kPatchLines == 8 ? 4 * x : x / 2 * 2 ^ line % 2 * 4)));
  }

  // The lane's pair of the ones and zeros, in the 8x8 matrix that starts at `depth` and `row`.
  __device__ __forceinline__ uint32_t Picks(int depth, int row) const {
    if (row >= S::kTaps || depth + 2 * (gpu::Lane() % 4) >= S::kWindow * S::kPatchLines) return 0;
    const float wanted = depth / S::kPatchLines - row;
    uint32_t ones;
    if constexpr (std::is_same_v<T, __half>) {
      asm("set.eq.f16x2.f16x2 %0, %1, %2;"
          : "=r"(ones)
          : "r"(rows_), "r"(gpu::PackPair<T>(wanted, wanted)));
    } else {
      asm("set.eq.bf16x2.bf16x2 %0, %1, %2;"
          : "=r"(ones)
          : "r"(rows_), "r"(gpu::PackPair<T>(wanted, wanted)));
    }
    return ones;
  }

  float* const totals_;
  int first_line_;  // That the lane points at.
  uint32_t rows_;   // For the lane's pair, its row less its y tap in the first matrix.
};

template <typename S>
using BiasGradient = std::conditional_t<S::kSumsInPlace, SumsInPlace<S>, SumsByProduct<S>>;

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_MARCH_BIAS_GRADIENT_CUH_
