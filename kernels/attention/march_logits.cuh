// Turns a patch's dots with a halo into logits in base 2, which are -infinity outside the window.
//
// All of a column's planes share their y and x, so the block works out once, in shared memory, what
// a lane must add at each z tap and line. That covers both forms of the bias, and the faces along
// x.
#ifndef STILLVOX_KERNELS_ATTENTION_MARCH_LOGITS_CUH_
#define STILLVOX_KERNELS_ATTENTION_MARCH_LOGITS_CUH_

#include <cmath>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "kernels/attention/march_column.cuh"

namespace stillvox::kernels::attention {

using gpu::FloatTile;
using gpu::PackedTile;

template <typename S>
using Dots = FloatTile[S::kChunks];
template <typename S>
using Weights = PackedTile[S::kChunks];

template <typename S>
constexpr float kScale = S::kSize == 64 ? 0.125F : 0.125F * std::numbers::sqrt2_v<float>;
template <typename S>
constexpr float kLog2Scale = static_cast<float>(std::numbers::log2e) * kScale<S>;

// A lane's two neighbouring elements, for its owner in `half` and the `line`th line that it sees.
template <typename S>
__device__ __forceinline__ float* PairOf(Dots<S>& dots, int half, int line) {
  line += half * S::kUnseenLines;
  return dots[line / 2].at + line % 2 * 4 + 2 * half;
}

template <typename S>
__device__ __forceinline__ uint32_t& PairOf(Weights<S>& weights, int half, int line) {
  line += half * S::kUnseenLines;
  return weights[line / 2].pair[line % 2 * 2 + half];
}

// Calls visit(half, the line as PairOf counts it) for the halves that see a line of the halo.
template <typename S, typename Visit>
__device__ __forceinline__ void ForEachHalf(int halo_line, Visit&& visit) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int line = halo_line - half * S::kUnseenLines;
    if (line >= 0 && line < S::kSeenLines) visit(half, line);
  }
}

// Fills the table for one halo along x: (z tap, line, owner's x, partner's x). tap_of(line) is a
// line's y tap, or out of range if the line blocks everything.
template <typename S, typename TapOf>
__device__ __forceinline__ void FillBias(const Column<S>& column, const float* bias, int halo,
                                         TapOf&& tap_of) {
  constexpr int kLine = S::kBiasLineBytes / 4;
  constexpr int kLinesAtOnce = 32 * S::kWarps / kLine;
  constexpr int kLines = S::kTaps * S::kBiasLines;
  const unsigned thread = Hidden(threadIdx.x);
  const Windows& windows = column.windows;
  const Axis axis = column.AxisOf(2);
  const int own = column.x + thread % kLine / 8;
  const int partner = column.halo_x + 8 * halo + thread % 8;
  const bool x_seen = (own < axis.length) & axis.Partners<S::kOwner>(own).contains(partner);
  const float* source = bias + int64_t{column.head} * windows.bias_count() +
                        windows.BiasIndex({0, 0, axis.Tap<S::kOwner>(own, partner)});
  // All the loads come first, so that their latencies overlap.
  float values[CeilDiv(kLines, kLinesAtOnce)];
#pragma unroll
  for (int turn = 0; turn * kLinesAtOnce < kLines; ++turn) {
    const unsigned line = turn * kLinesAtOnce + thread / kLine;
    const unsigned z = line / S::kBiasLines;
    const unsigned y = tap_of(line % S::kBiasLines);
    const bool seen = x_seen & (z < windows.taps[0]) & (y < windows.taps[1]);
    values[turn] = LoadIf(seen & (bias != nullptr),
                          source + (z * windows.bias_extent[1] + y) * windows.bias_extent[2],
                          seen ? 0.0F : -INFINITY);
  }
  auto* table = reinterpret_cast<float*>(MarchShared() + S::kBiasStart) + halo * kLines * kLine;
#pragma unroll
  for (int turn = 0; turn * kLinesAtOnce < kLines; ++turn) {
    const unsigned i = turn * kLinesAtOnce * kLine + thread;
    if (i < kLines * kLine) table[i] = std::numbers::log2e_v<float> * values[turn];
  }
}

template <typename S>
__device__ __forceinline__ void AddBias(float* pair, float2 bias) {
  pair[0] = fmaf(pair[0], kLog2Scale<S>, bias.x);
  pair[1] = fmaf(pair[1], kLog2Scale<S>, bias.y);
}

// A line of the table is the partner's line less the owner's, so both halves add the same values.
template <typename S>
class CutLogits {
 public:
  __device__ __forceinline__ CutLogits(const Column<S>& column, const float* bias)
      : lines_{-column.halo_y, column.windows.extent[1] - column.halo_y},
        at_face_(gpu::Uniform(lines_.begin > 0 || lines_.end < S::kHaloLines)) {
    FillBias(column, bias, 0, [](int line) {
      const int tap = line - (S::kHalfLines - 1);
      return S::kOwner == Owner::kQuery ? tap : S::kWindow - 1 - tap;
    });
    const int row = Hidden(gpu::TileRow(0));
    lane_offset_ = Kept((S::kHalfLines - 1 - row / S::kPatchWidth) * S::kBiasLineBytes +
                        row % S::kPatchWidth * 32 + gpu::Lane() % 4 * 8);
  }

  __device__ __forceinline__ void Make(Dots<S>& dots, const char* shared, int z_tap, int,
                                       int) const {
    const char* plane = shared + S::kBiasStart + z_tap * S::kBiasPlaneBytes + lane_offset_;
#pragma unroll
    for (int line = 0; line < S::kSeenLines; ++line) {
      const float2 bias = *reinterpret_cast<const float2*>(plane + line * S::kBiasLineBytes);
      AddBias<S>(PairOf<S>(dots, 0, line), bias);
      AddBias<S>(PairOf<S>(dots, 1, line), bias);
    }
    if (!at_face_) return;
    const auto block_if = [&](bool outside, int halo_line) {
      ForEachHalf<S>(halo_line, [&](int half, int line) {
        float* pair = PairOf<S>(dots, half, line);
        if (outside) pair[0] = pair[1] = -INFINITY;
      });
    };
#pragma unroll
    for (int line = 0; line < S::kRadius; ++line) {
      block_if(lines_.begin > 0, line);
      block_if(S::kHaloLines - 1 - line >= lines_.end, S::kHaloLines - 1 - line);
    }
    // Only a patch that overhangs the volume has more.
    if (lines_.end >= S::kHaloLines - S::kRadius) return;
#pragma unroll
    for (int line = S::kRadius + 1; line < S::kHaloLines - S::kRadius; ++line) {
      block_if(line >= Hidden(lines_.end), line);
    }
  }

 private:
  Range lines_;  // Of the halo, those inside the volume.
  bool at_face_;
  int lane_offset_;
};

// A line of the table is a y tap. A second table has, for each line of a halo, where each of a
// lane's two owners finds its values.
template <typename S>
class ShiftedLogits {
 public:
  __device__ __forceinline__ ShiftedLogits(const Column<S>& column, const float* bias) {
#pragma unroll 1
    for (int halo = 0; halo < column.halos_x; ++halo) {
      FillBias(column, bias, halo, [](int line) { return line; });
    }
    const Axis axis = column.AxisOf(1);
    auto* table = reinterpret_cast<uint32_t*>(MarchShared() + S::kLineTableStart);
#pragma unroll 1
    for (int line = gpu::Warp(); line < S::kMaxHalos * S::kHaloLines; line += S::kWarps) {
      uint32_t offsets = 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = Hidden(gpu::TileRow(half));
        const int own = column.y + row / S::kPatchWidth;
        const int partner = column.halo_y + line;
        const int tap = axis.Partners<S::kOwner>(own).contains(partner)
                            ? axis.Tap<S::kOwner>(own, partner)
                            : S::kTaps;
        // An owner beyond the volume may have any tap.
        offsets |= (min(static_cast<unsigned>(tap), S::kTaps) * S::kBiasLineBytes +
                    row % S::kPatchWidth * 32 + gpu::Lane() % 4 * 8)
                   << (16 * half);
      }
      table[(line / 2 * 32 + gpu::Lane()) * 2 + line % 2] = offsets;
    }
  }

  __device__ __forceinline__ void Make(Dots<S>& dots, const char* shared, int z_tap, int halo_y,
                                       int halo_x) const {
    const char* plane = shared + S::kBiasStart + (halo_x * S::kTaps + z_tap) * S::kBiasPlaneBytes;
    const auto* table =
        reinterpret_cast<const uint2*>(shared + S::kLineTableStart + halo_y * S::kLineTableBytes) +
        gpu::Lane();
#pragma unroll
    for (int c = 0; c < S::kChunks; ++c) {
      const uint2 offsets = table[32 * c];
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const uint32_t word = p < 2 ? offsets.x : offsets.y;
        AddBias<S>(dots[c].at + 2 * p, *reinterpret_cast<const float2*>(
                                           plane + (p % 2 == 0 ? word & 0xffff : word >> 16)));
      }
    }
  }
};

template <typename S>
using Logits = std::conditional_t<S::kShift, ShiftedLogits<S>, CutLogits<S>>;

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_MARCH_LOGITS_CUH_
