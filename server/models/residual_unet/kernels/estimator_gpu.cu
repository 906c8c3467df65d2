// The estimator. blockIdx.y is the tile, and cells are taken in the order of memory, so that no
// extent wastes threads. Four neighbouring lanes share a cell, each with a quarter of a block's
// filters or channels.
#include <cuda_fp16.h>

#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/mma.cuh"
#include "server/models/residual_unet/kernels/cell_steps.h"
#include "server/models/residual_unet/kernels/work.h"

namespace stillvox::kernels::tile {
namespace {

constexpr int kThreads = 128;
constexpr int kQuarters = 4;
constexpr int kLaneFilters = kFilterBlock / kQuarters;
constexpr int kLaneChannels = kChannelBlock / kQuarters;
// A warp convolves two MMA M tiles of 16 cells, which gives a lane four cells, 8 apart.
constexpr int kWarpCells = 32;
constexpr int kLaneCells = 4;

using Channels = float[kLaneChannels];

__device__ float SumOverCell(float value) {
  value += __shfl_xor_sync(~0U, value, 1);
  return value + __shfl_xor_sync(~0U, value, 2);
}

// Stores a lane's part of the residual stream, and of what the next convolution reads.
__device__ void StoreHidden(const Channels& values, float* hidden, void* rectified, int64_t at) {
  auto* quads = reinterpret_cast<float4*>(hidden + at);
  quads[0] = {values[0], values[1], values[2], values[3]};
  quads[1] = {values[4], values[5], values[6], values[7]};
  const auto pack = [&](int c) {
    constexpr float kLargest = 65504;
    return ptx::cvt_rn_x2<__half>(Clamp(values[c], 0.0F, kLargest),
                                  Clamp(values[c + 1], 0.0F, kLargest));
  };
  static_cast<uint4*>(rectified)[at / kLaneChannels] = {pack(0), pack(2), pack(4), pack(6)};
}

// Floats from one cell's log energies to the next one's in shared memory, and in another bank.
__host__ __device__ int EnergyPitch(const PackedLayout& layout) {
  return layout.filter_blocks() * kFilterBlock + 1;
}

// The filters and the first layer. The filters stay in float32, because they cancel a bright
// image to measure faint noise.
__global__ void __launch_bounds__(kThreads, 4) Describe(const Work work) {
  const int tile = blockIdx.y;
  const TileState state = work.states[tile];
  if (!state.estimates()) return;
  const int quarter = threadIdx.x % kQuarters;
  const int wanted = (blockIdx.x * kThreads + threadIdx.x) / kQuarters;
  // Lanes past the end repeat the last cell, so that whole warps reach the barrier.
  const int cell = min(wanted, work.cell_count - 1);
  float* energies = reinterpret_cast<float*>(gpu::DynamicShared()) +
                    threadIdx.x / kQuarters * EnergyPitch(work.layout);
  CellSums sums = {};
  for (int block = 0; block < work.layout.filter_blocks(); ++block) {
    sums = FilterCell<kLaneFilters>(work, tile, state.scale, work.CellAt(cell),
                                    block * kFilterBlock + quarter * kLaneFilters, energies);
  }
  __syncwarp();
  if (wanted != cell) return;
  const int64_t index = work.CellIndex(tile, cell);
  for (int first = quarter * kLaneChannels; first < work.layout.width(); first += kChannelBlock) {
    Channels hidden;
    const Pair pair = MixCell(work, energies, sums, state.tile.rician, first, hidden);
    StoreHidden(hidden, work.hidden, work.rectified[0], index * work.layout.width() + first);
    if (first == 0) work.votes[0][index] = pair;
  }
}

// A bit for each tap that lies inside the grid; none for a cell past the end.
__device__ uint32_t TapsInside(const Work& work, int cell) {
  if (cell >= work.cell_count) return 0;
  const Point p = work.CellAt(cell);
  const auto spread = [](uint32_t taps, int step, int at, int length) {
    return (at > 0 ? taps : 0) | taps << step | (at + 1 < length ? taps << 2 * step : 0);
  };
  return spread(spread(spread(1, 1, p.x, work.cells.x), 3, p.y, work.cells.y), 9, p.z,
                work.cells.z);
}

// One block of a convolution's outputs for the lane's cells, of which `index` is the first.
//
// An MMA does not care how K is ordered, so long as both operands agree. So a lane's
// fragments are simply its 8 channels, one load from the cache, and the rows of the weights are
// picked so that its results are those 8 channels too.
__device__ __forceinline__ void Convolve(const Work& work, int layer, int out_block, int64_t index,
                                         const uint32_t (&inside)[kLaneCells],
                                         Channels (&outputs)[kLaneCells]) {
  const PackedLayout& layout = work.layout;
  const int pitch = layout.width() / kLaneChannels;
  const int part = threadIdx.x % kQuarters;
  const int column = threadIdx.x % 32 / kQuarters;
  const uint4* inputs = static_cast<const uint4*>(work.rectified[layer]) + index * pitch + part;
  const uint4* weights = reinterpret_cast<const uint4*>(work.weights + layout.convolutions()) +
                         (column / 2 * kLaneChannels + column % 2) * kQuarters + part;
  float sums[2][4][4] = {};
  for (int in_block = 0; in_block < layout.channel_blocks(); ++in_block) {
#pragma unroll 1
    for (int row = 0; row < 9; ++row) {
      const int shift = Offset(work.cells, -1, row % 3 - 1, row / 3 - 1);
      const uint4* source = inputs + int64_t{shift} * pitch + in_block * kQuarters;
      uint4 a[3][kLaneCells];
      uint4 b[3][4];
#pragma unroll
      for (int dx = 0; dx < 3; ++dx) {
        const int tap = row * 3 + dx;
        const uint4* block =
            weights + layout.block(layer, out_block, tap, in_block) / kLaneChannels;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          a[dx][i] = inside[i] >> tap & 1 ? __ldg(source + (8 * i + dx) * pitch) : uint4{};
          b[dx][i] = __ldg(block + 2 * i * kQuarters);
        }
      }
#pragma unroll
      for (int dx = 0; dx < 3; ++dx) {
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          const uint4& top = a[dx][2 * m];
          const uint4& bottom = a[dx][2 * m + 1];
#pragma unroll
          for (int n = 0; n < 4; ++n) {
            const uint4& w = b[dx][n];
            ptx::mma_m16n8k16<__half>(sums[m][n], {top.x, bottom.x, top.y, bottom.y}, w.x, w.y);
            ptx::mma_m16n8k16<__half>(sums[m][n], {top.z, bottom.z, top.w, bottom.w}, w.z, w.w);
          }
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kLaneCells; ++i) {
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) outputs[i][c] = sums[i / 2][c / 2][i % 2 * 2 + c % 2];
  }
}

// One residual layer, and after the second the head.
template <int kLayer>
__global__ void __launch_bounds__(kThreads, 4) Refine(const Work work) {
  const int tile = blockIdx.y;
  const int warp_cell = (blockIdx.x * kThreads + threadIdx.x) / 32 * kWarpCells;
  if (!work.states[tile].estimates() || warp_cell >= work.cell_count) return;
  const int cell = warp_cell + threadIdx.x % 32 / kQuarters;
  const int part = threadIdx.x % kQuarters;
  const int64_t index = work.CellIndex(tile, cell);
  const int width = work.layout.width();
  uint32_t inside[kLaneCells];
#pragma unroll
  for (int i = 0; i < kLaneCells; ++i) inside[i] = TapsInside(work, cell + 8 * i);

  Pair heads[kLaneCells] = {};
  for (int first = part * kLaneChannels; first < width + part * kLaneChannels;
       first += kChannelBlock) {
    Channels outputs[kLaneCells];
    Convolve(work, kLayer, first / kChannelBlock, index, inside, outputs);
    const float* head = work.weights + work.layout.head() + first;
#pragma unroll
    for (int i = 0; i < kLaneCells; ++i) {
      if (inside[i] == 0) continue;
      const int64_t at = (index + 8 * i) * width + first;
      const auto* skip = reinterpret_cast<const Quad*>(work.hidden + at);
      const Quad halves[2] = {skip[0], skip[1]};
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) {
        outputs[i][c] += halves[c / 4].at[c % 4];
        if constexpr (kLayer == 1) {
          heads[i].first += head[c] * Rectify(outputs[i][c]);
          heads[i].second += head[width + c] * Rectify(outputs[i][c]);
        }
      }
      if constexpr (kLayer == 0) StoreHidden(outputs[i], work.hidden, work.rectified[1], at);
    }
  }
  if constexpr (kLayer == 1) {
    // Each of the four lanes votes for one of their four cells.
    Pair own = {};
#pragma unroll
    for (int i = 0; i < kLaneCells; ++i) {
      const Pair head = {SumOverCell(heads[i].first), SumOverCell(heads[i].second)};
      if (i == part) own = head;
    }
    if (cell + 8 * part >= work.cell_count) return;
    Pair& vote = work.votes[0][index + 8 * part];
    vote = Vote(work, vote, own);
  }
}

__global__ void __launch_bounds__(kThreads) Smooth(const Work work, int axis) {
  const int cell = blockIdx.x * kThreads + threadIdx.x;
  if (cell < work.cell_count && work.states[blockIdx.y].estimates()) {
    SmoothCell(work, blockIdx.y, cell, axis);
  }
}

}  // namespace

void EstimateOnCuda(const Work& work, CUstream_st* stream) {
  const auto grid = [&](int cells_a_block, int shared_bytes = 0) {
    return gpu::Grid{dim3(CeilDiv(work.cell_count, cells_a_block), work.tiles), kThreads,
                     shared_bytes};
  };
  constexpr int kDescribed = kThreads / kQuarters;
  gpu::Launch(Describe, grid(kDescribed, kDescribed * EnergyPitch(work.layout) * sizeof(float)),
              stream, work);
  gpu::Launch(Refine<0>, grid(kThreads / 32 * kWarpCells), stream, work);
  gpu::Launch(Refine<1>, grid(kThreads / 32 * kWarpCells), stream, work);
  for (int axis = 0; axis < 3; ++axis) gpu::Launch(Smooth, grid(kThreads), stream, work, axis);
}

}  // namespace stillvox::kernels::tile
