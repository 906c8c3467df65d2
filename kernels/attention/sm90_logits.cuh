// Turns a patch's scores into logits in base 2: scaled, biased, and -infinity outside the window.
//
// All of a work tile's patches have the same y and x, so the block tabulates once, in shared
// memory, what a lane must add at each z tap and line. The table covers both forms of the bias, the
// window's mask, and the faces along x.
#ifndef STILLVOX_KERNELS_ATTENTION_SM90_LOGITS_CUH_
#define STILLVOX_KERNELS_ATTENTION_SM90_LOGITS_CUH_

#include <cmath>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "kernels/attention/sm90_work_tile.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/compiler_fence.cuh"
#include "kernels/ptx/ld_st.cuh"

namespace stillvox::kernels::attention {

using gpu::AccumFragment;
using gpu::OperandFragment;

template <typename Traits>
using Scores = AccumFragment[Traits::kNTiles];
template <typename Traits>
using Probs = OperandFragment[Traits::kNTiles];

template <typename Traits>
constexpr float kScale = Traits::kHeadSize == 64 ? 0.125F : 0.125F * std::numbers::sqrt2_v<float>;
template <typename Traits>
constexpr float kLog2Scale = static_cast<float>(std::numbers::log2e) * kScale<Traits>;

// A lane's two neighbouring elements, for its row in `half` and the `line`th line that the row
// sees.
template <typename Traits>
__device__ __forceinline__ float* PairOf(Scores<Traits>& scores, int half, int line) {
  line += half * Traits::kUnseenLines;
  return scores[line / 2].at + line % 2 * 4 + 2 * half;
}

template <typename Traits>
__device__ __forceinline__ uint32_t& PairOf(Probs<Traits>& probs, int half, int line) {
  line += half * Traits::kUnseenLines;
  return probs[line / 2].pair[line % 2 * 2 + half];
}

// Calls visit(half, the line as PairOf counts it) for the halves that see a line of the halo.
template <typename Traits, typename Visit>
__device__ __forceinline__ void ForEachHalf(int halo_line, Visit&& visit) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int line = halo_line - half * Traits::kUnseenLines;
    if (line >= 0 && line < Traits::kSeenLines) visit(half, line);
  }
}

// Fills the table for one halo along x, as (z tap, line, row's x, column's x). tap_of(line) is a
// line's y tap, or out of range if the whole line is masked.
template <typename Traits, typename TapOf>
__device__ __forceinline__ void FillBias(const WorkTile<Traits>& tile, const float* bias, int halo,
                                         TapOf&& tap_of) {
  constexpr int kLine = Traits::kBiasLineBytes / 4;
  constexpr int kLinesAtOnce = 32 * Traits::kWarps / kLine;
  constexpr int kLines = Traits::kTaps * Traits::kBiasLines;
  const unsigned thread = ptx::opaque(threadIdx.x);
  const Windows& windows = tile.windows;
  const Axis axis = tile.AxisOf(2);
  const int row_at = tile.x + thread % kLine / 8;
  const int column_at = tile.halo_x + 8 * halo + thread % 8;
  const bool x_seen =
      (row_at < axis.length) & axis.Columns<Traits::kRowType>(row_at).contains(column_at);
  const float* source = bias + int64_t{tile.head} * windows.bias_count() +
                        windows.BiasIndex({0, 0, axis.Tap<Traits::kRowType>(row_at, column_at)});
  // All the loads come first, so that their latencies overlap.
  float values[CeilDiv(kLines, kLinesAtOnce)];
#pragma unroll
  for (int turn = 0; turn * kLinesAtOnce < kLines; ++turn) {
    const unsigned line = turn * kLinesAtOnce + thread / kLine;
    const unsigned z = line / Traits::kBiasLines;
    const unsigned y = tap_of(line % Traits::kBiasLines);
    const bool seen = x_seen & (z < windows.taps[0]) & (y < windows.taps[1]);
    values[turn] =
        ptx::ld_global_nc_if(seen & (bias != nullptr),
                             source + (z * windows.bias_extent[1] + y) * windows.bias_extent[2],
                             seen ? 0.0F : -INFINITY);
  }
  auto* table = reinterpret_cast<float*>(Sm90Shared() + Traits::kBiasStart) + halo * kLines * kLine;
#pragma unroll
  for (int turn = 0; turn * kLinesAtOnce < kLines; ++turn) {
    const unsigned i = turn * kLinesAtOnce * kLine + thread;
    if (i < kLines * kLine) table[i] = std::numbers::log2e_v<float> * values[turn];
  }
}

template <typename Traits>
__device__ __forceinline__ void AddBias(float* pair, float2 bias) {
  pair[0] = fmaf(pair[0], kLog2Scale<Traits>, bias.x);
  pair[1] = fmaf(pair[1], kLog2Scale<Traits>, bias.y);
}

// For cut windows. The table is indexed by the column's y minus the row's, so a lane's two rows add
// the same values.
template <typename Traits>
class CutLogits {
 public:
  __device__ __forceinline__ CutLogits(const WorkTile<Traits>& tile, const float* bias)
      : lines_{-tile.halo_y, tile.windows.extent[1] - tile.halo_y},
        at_face_(gpu::Uniform(lines_.begin > 0 || lines_.end < Traits::kHaloLines)) {
    FillBias(tile, bias, 0, [](int line) {
      const int tap = line - (Traits::kHalfLines - 1);
      return Traits::kRowType == RowType::kQuery ? tap : Traits::kWindow - 1 - tap;
    });
    const int row = ptx::opaque(gpu::FragmentRow(0));
    lane_offset_ = gpu::KeepInRegister((Traits::kHalfLines - 1 - row / Traits::kPatchWidth) *
                                           Traits::kBiasLineBytes +
                                       row % Traits::kPatchWidth * 32 + gpu::LaneIndex() % 4 * 8);
  }

  __device__ __forceinline__ void Make(Scores<Traits>& scores, const char* shared, int z_tap, int,
                                       int) const {
    const char* plane =
        shared + Traits::kBiasStart + z_tap * Traits::kBiasPlaneBytes + lane_offset_;
#pragma unroll
    for (int line = 0; line < Traits::kSeenLines; ++line) {
      const float2 bias = *reinterpret_cast<const float2*>(plane + line * Traits::kBiasLineBytes);
      AddBias<Traits>(PairOf<Traits>(scores, 0, line), bias);
      AddBias<Traits>(PairOf<Traits>(scores, 1, line), bias);
    }
    if (!at_face_) return;
    const auto mask_if = [&](bool outside, int halo_line) {
      ForEachHalf<Traits>(halo_line, [&](int half, int line) {
        float* pair = PairOf<Traits>(scores, half, line);
        if (outside) pair[0] = pair[1] = -INFINITY;
      });
    };
#pragma unroll
    for (int line = 0; line < Traits::kRadius; ++line) {
      mask_if(lines_.begin > 0, line);
      mask_if(Traits::kHaloLines - 1 - line >= lines_.end, Traits::kHaloLines - 1 - line);
    }
    // Only a patch that overhangs the volume has more.
    if (lines_.end >= Traits::kHaloLines - Traits::kRadius) return;
#pragma unroll
    for (int line = Traits::kRadius + 1; line < Traits::kHaloLines - Traits::kRadius; ++line) {
      mask_if(line >= ptx::opaque(lines_.end), line);
    }
  }

 private:
  Range lines_;  // Of the halo, those inside the volume.
  bool at_face_;
  int lane_offset_;
};

// For shifted windows. The table is indexed by the y tap. A second table holds, for each line of a
// halo, the offsets into the first for a lane's two rows.
template <typename Traits>
class ShiftedLogits {
 public:
  __device__ __forceinline__ ShiftedLogits(const WorkTile<Traits>& tile, const float* bias) {
#pragma unroll 1
    for (int halo = 0; halo < tile.halos_x; ++halo) {
      FillBias(tile, bias, halo, [](int line) { return line; });
    }
    const Axis axis = tile.AxisOf(1);
    auto* table = reinterpret_cast<uint32_t*>(Sm90Shared() + Traits::kLineTableStart);
#pragma unroll 1
    for (int line = gpu::WarpIndex(); line < Traits::kMaxHalos * Traits::kHaloLines;
         line += Traits::kWarps) {
      uint32_t offsets = 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = ptx::opaque(gpu::FragmentRow(half));
        const int row_at = tile.y + row / Traits::kPatchWidth;
        const int column_at = tile.halo_y + line;
        const int tap = axis.Columns<Traits::kRowType>(row_at).contains(column_at)
                            ? axis.Tap<Traits::kRowType>(row_at, column_at)
                            : Traits::kTaps;
        // A row beyond the volume may have any tap, so it is clamped.
        offsets |= (min(static_cast<unsigned>(tap), Traits::kTaps) * Traits::kBiasLineBytes +
                    row % Traits::kPatchWidth * 32 + gpu::LaneIndex() % 4 * 8)
                   << (16 * half);
      }
      table[(line / 2 * 32 + gpu::LaneIndex()) * 2 + line % 2] = offsets;
    }
  }

  __device__ __forceinline__ void Make(Scores<Traits>& scores, const char* shared, int z_tap,
                                       int halo_y, int halo_x) const {
    const char* plane =
        shared + Traits::kBiasStart + (halo_x * Traits::kTaps + z_tap) * Traits::kBiasPlaneBytes;
    const auto* table = reinterpret_cast<const uint2*>(shared + Traits::kLineTableStart +
                                                       halo_y * Traits::kLineTableBytes) +
                        gpu::LaneIndex();
#pragma unroll
    for (int c = 0; c < Traits::kNTiles; ++c) {
      const uint2 offsets = table[32 * c];
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const uint32_t word = p < 2 ? offsets.x : offsets.y;
        AddBias<Traits>(
            scores[c].at + 2 * p,
            *reinterpret_cast<const float2*>(plane + (p % 2 == 0 ? word & 0xffff : word >> 16)));
      }
    }
  }
};

template <typename Traits>
using Logits = std::conditional_t<Traits::kShift, ShiftedLogits<Traits>, CutLogits<Traits>>;

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM90_LOGITS_CUH_
