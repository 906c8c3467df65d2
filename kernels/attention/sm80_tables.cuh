// The tables that an sm80 block fills once, in shared memory.
//
// Which of a patch's columns are in which row's window, and with which tap, is the same in every
// plane. A warp records that as offsets into the bias table, where a pair that is outside the
// window points at -infinity. Edges, bias forms, windows and dilation thus cost the mainloop no
// code.
#ifndef STILLVOX_KERNELS_ATTENTION_SM80_TABLES_CUH_
#define STILLVOX_KERNELS_ATTENTION_SM80_TABLES_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/attention/sm80_plan.h"
#include "kernels/attention/window.h"
#include "kernels/common/fragment.cuh"
#include "kernels/common/warp.cuh"

namespace stillvox::kernels::attention {

// Division of small numbers: exact while dividend * divisor < 65536.
class SmallDivisor {
 public:
  __device__ explicit SmallDivisor(int divisor) : factor_(CeilDiv(65536, divisor)) {}
  __device__ int Divide(int dividend) const { return dividend * factor_ >> 16; }

 private:
  int factor_;
};

// One head's `bias`, or zeros if it is null, times `factor`. After the last z tap comes a plane of
// -infinity.
__device__ __forceinline__ void FillBias(const Sm80Plan& plan, const float* bias, float factor) {
  const Voxel& taps = plan.windows.taps;
  const int length = plan.bias_plane_bytes / 4;
  const SmallDivisor by_length(length / 32);
  const SmallDivisor by_width(taps[2]);
  auto* table = reinterpret_cast<float*>(gpu::DynamicShared() + plan.bias_start);
#pragma unroll 2
  for (int i = threadIdx.x; i < (taps[0] + 1) * length; i += blockDim.x) {
    const int z = by_length.Divide(i / 32);
    const int y = by_width.Divide(i - z * length);
    const int x = i - z * length - y * taps[2];
    const bool is_tap = z < taps[0] && y < taps[1];
    float value = is_tap ? 0.0F : -INFINITY;
    if (is_tap && bias != nullptr) value = factor * __ldg(bias + plan.windows.BiasIndex({z, y, x}));
    table[i] = value;
  }
}

// A patch's view along y or x.
template <RowType kRowType>
struct PatchAxis {
  __device__ __forceinline__ PatchAxis(const Axis& axis, int corner, int stage_begin)
      : axis(axis),
        corner(corner),
        halo(axis.Columns<kRowType>(Range{corner, min(corner + kPatch, axis.length)})),
        in_stage(halo.begin - stage_begin) {}

  // The tap between a row of the patch and a column of its halo, or -1.
  __device__ __forceinline__ int Tap(int row, int column) const {
    row += corner;
    column += halo.begin;
    const bool seen = (row < axis.length) & axis.Columns<kRowType>(row).contains(column);
    return seen ? axis.Tap<kRowType>(row, column) : -1;
  }

  Axis axis;
  int corner;
  Range halo;
  int in_stage;  // Where the halo starts.
};

// Fills tables first, first + step, ... of a patch, and returns how many it has in all.
template <RowType kRowType>
__device__ __forceinline__ int FillNTileTables(const Sm80Plan& plan, int column_bytes,
                                               const PatchAxis<kRowType>& ys,
                                               const PatchAxis<kRowType>& xs, int first, int step,
                                               NTileTable* tables) {
  const int width = xs.halo.size();
  const SmallDivisor by_width(width);
  const int column_count = ys.halo.size() * width;
  const int n_tiles = CeilDiv(column_count, kTileN);
  const int lane = gpu::LaneIndex();
#pragma unroll 1
  for (int c = first; c < n_tiles; c += step) {
    // The middle goes first: every row sees some of it, so all get their first row maximum at once.
    const int rotated = c + (n_tiles - 1) / 2;
    const int start = (rotated < n_tiles ? rotated : rotated - n_tiles) * kTileN;
    NTileTable& table = tables[c];
    uint32_t pairs[4] = {};
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int i = start + gpu::FragmentColumn(gpu::ColumnSlotOf(e));
      const int y = by_width.Divide(i);
      const int tap_y = ys.Tap(gpu::FragmentRow(gpu::RowHalfOf(e)) / kPatch, y);
      const int tap_x = xs.Tap(gpu::FragmentRow(0) % kPatch, i - y * width);
      const bool seen = (tap_y | tap_x) >= 0;
      const int tap = tap_y * plan.windows.taps[2] + tap_x;
      // Masked lanes all read one word, in a bank that no other lane reads.
      const uint32_t banks = __reduce_or_sync(gpu::kFullMask, seen ? 1U << (tap & 31) : 0);
      const int masked = plan.masked_tap + (__popc(banks & ~(banks + 1)) & 31);
      pairs[e / 2] |= (seen ? tap : masked) * 4 << (16 * (e % 2));
    }
    *reinterpret_cast<uint4*>(table.bias_offsets[lane]) = {pairs[0], pairs[1], pairs[2], pairs[3]};

    // Columns past the end are masked, and only need to point at finite numbers.
    const auto vector_of = [&](int column) {
      const int i = min(start + column, column_count - 1);
      const int y = by_width.Divide(i);
      return ((ys.in_stage + y) * plan.line_bytes + (xs.in_stage + i - y * width) * column_bytes) >>
             4;
    };
    table.ldmatrix_rows[lane][0] = vector_of(gpu::LdmatrixB::row()) + gpu::LdmatrixB::vector();
    table.ldmatrix_rows[lane][1] = vector_of(gpu::LdmatrixA::row()) + gpu::LdmatrixA::vector();
    if (lane < kTileN) table.columns[lane % 4][lane / 4] = vector_of(gpu::FragmentColumn(lane / 4));
  }
  return n_tiles;
}

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM80_TABLES_CUH_
