// The estimator's CPU twin.
#include <algorithm>
#include <cstdint>

#include "kernels/common/cpu_scalar.h"
#include "server/models/residual_unet/kernels/cell_steps.h"
#include "server/models/residual_unet/kernels/work.h"

namespace stillvox::kernels::tile {
namespace {

using Channels = float[kChannelBlock];

STILLVOX_CPU_CLONES void DescribeCell(const Work& work, int tile, int cell) {
  const TileState& state = work.states[tile];
  float energies[EstimatorShape::kMaxWidth];
  constexpr int kVector = 8;
  CellSums sums = {};
  for (int first = 0; first < work.layout.shape.filters; first += kVector) {
    sums = FilterCell<kVector>(work, tile, state.scale, work.CellAt(cell), first, energies);
  }
  const int64_t index = work.CellIndex(tile, cell);
  for (int first = 0; first < work.layout.width(); first += kChannelBlock) {
    Channels hidden;
    work.votes[0][index] = MixCell(work, energies, sums, state.tile.rician, first, hidden);
    const int64_t at = index * work.layout.width() + first;
    std::ranges::copy(hidden, work.hidden + at);
    std::ranges::transform(hidden, static_cast<float*>(work.rectified[0]) + at, Rectify);
  }
}

// Adds one block of a convolution's outputs to `sums`.
void Convolve(const Work& work, int tile, const Point& p, int layer, int out_block,
              Channels& sums) {
  const PackedLayout& layout = work.layout;
  // Two sets of sums keep both of a core's multipliers busy.
  Channels even = {};
  Channels odd = {};
  for (int tap = 0; tap < kTaps; ++tap) {
    const Point q = {p.x + tap % 3 - 1, p.y + tap / 3 % 3 - 1, p.z + tap / 9 - 1};
    if (!Contains(work.cells, q.x, q.y, q.z)) continue;
    const float* inputs = static_cast<const float*>(work.rectified[layer]) +
                          work.CellIndex(tile, Offset(work.cells, q.x, q.y, q.z)) * layout.width();
    const float* weights =
        work.weights + layout.convolutions() + layout.block(layer, out_block, tap, 0);
    for (int in = 0; in < layout.width(); in += 2, weights += 2 * kChannelBlock) {
#pragma omp simd
      for (int c = 0; c < kChannelBlock; ++c) {
        even[c] += weights[c] * inputs[in];
        odd[c] += weights[kChannelBlock + c] * inputs[in + 1];
      }
    }
  }
  for (int c = 0; c < kChannelBlock; ++c) sums[c] += even[c] + odd[c];
}

// One residual layer, and after the second the head.
STILLVOX_CPU_CLONES void RefineCell(const Work& work, int tile, int cell, int layer) {
  const int width = work.layout.width();
  const int64_t index = work.CellIndex(tile, cell);
  Pair head = {};
  for (int first = 0; first < width; first += kChannelBlock) {
    const int64_t at = index * width + first;
    Channels hidden;
    std::copy_n(work.hidden + at, kChannelBlock, hidden);
    Convolve(work, tile, work.CellAt(cell), layer, first / kChannelBlock, hidden);
    if (layer == 0) {
      std::ranges::copy(hidden, work.hidden + at);
      std::ranges::transform(hidden, static_cast<float*>(work.rectified[1]) + at, Rectify);
      continue;
    }
    const float* weights = work.weights + work.layout.head() + first;
    for (int c = 0; c < kChannelBlock; ++c) {
      head.first += weights[c] * Rectify(hidden[c]);
      head.second += weights[width + c] * Rectify(hidden[c]);
    }
  }
  if (layer == 1) work.votes[0][index] = Vote(work, work.votes[0][index], head);
}

// Calls visit(tile, cell) for the tiles whose sigma is estimated.
template <typename Visit>
void ForEachCell(const Work& work, const Visit& visit) {
  constexpr int kRun = 128;
  const int64_t cells = work.CellIndex(work.tiles, 0);
#pragma omp parallel for schedule(dynamic, kRun) if (cells > kRun)
  for (int64_t i = 0; i < cells; ++i) {
    const int tile = static_cast<int>(i / work.cell_count);
    if (work.states[tile].estimates()) visit(tile, static_cast<int>(i % work.cell_count));
  }
}

}  // namespace

void EstimateOnCpu(const Work& work) {
  ForEachCell(work, [&](int tile, int cell) { DescribeCell(work, tile, cell); });
  for (int layer = 0; layer < 2; ++layer) {
    ForEachCell(work, [&](int tile, int cell) { RefineCell(work, tile, cell, layer); });
  }
  for (int axis = 0; axis < 3; ++axis) {
    ForEachCell(work, [&](int tile, int cell) { SmoothCell(work, tile, cell, axis); });
  }
}

}  // namespace stillvox::kernels::tile
