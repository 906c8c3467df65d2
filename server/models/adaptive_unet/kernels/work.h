// A batch's workspace, as the CPU and CUDA passes see it.
//
// A pass has Visit(work, tile, state, item), which is called once for each quad, cell or voxel of
// each tile, in any order. If that returns Sums, they are added over the tile in a fixed order and
// handed to the pass's Conclude(work, tile, sums, state), which alone may change the state.
#ifndef STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_WORK_H_
#define STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_WORK_H_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/common/types.h"
#include "server/models/adaptive_unet/kernels/tile.h"
#include "server/models/tiles/quads.h"

namespace stillvox::kernels::adaptive {

using tile::Clamp;
using tile::Contains;
using tile::kCell;
using tile::Offset;
using tile::Pair;
using tile::Point;
using tile::Quad;
using tile::Row;
using tile::Unpadded;

inline constexpr int kCellVoxels = kCell * kCell * kCell;
// Sums are taken over chunks of this many quads or cells, and then over a tile's chunks.
inline constexpr int kQuadChunk = 512;
inline constexpr int kCellChunk = 128;
inline constexpr int kMaxSums = 3 + kCorrelations;

// Keeps a logarithm or a quotient finite where a cell holds nothing.
inline constexpr float kTiny = 1e-37F;
// Values and sigmas are cut to this, so that no sum of floats overflows. No pass squares either.
inline constexpr float kLargest = 0x1p122F;

// The workspace's image is NaN where a voxel is not inside, and later where it is not live.
inline constexpr float kAbsent = NAN;
STILLVOX_HOST_DEVICE bool IsPresent(float voxel) { return !std::isnan(voxel); }

STILLVOX_HOST_DEVICE bool IsAnyPresent(const Quad& quad) {
  return IsPresent(quad.at[0]) || IsPresent(quad.at[1]) || IsPresent(quad.at[2]) ||
         IsPresent(quad.at[3]);
}

// Both ignore a NaN on the right, and unlike fmax and fmin are one instruction on a CPU.
STILLVOX_HOST_DEVICE float Larger(float a, float b) { return b > a ? b : a; }
STILLVOX_HOST_DEVICE float Smaller(float a, float b) { return b < a ? b : a; }

template <int N>
struct Sums {
  static_assert(N <= kMaxSums);
  static constexpr int kCount = N;

  STILLVOX_HOST_DEVICE void Add(const Sums& other) {
    STILLVOX_UNROLL
    for (int i = 0; i < N; ++i) at[i] += other.at[i];
  }

  // For sums whose first is that of the weights. It is 0 if there is no weight.
  STILLVOX_HOST_DEVICE double WeightedMean(int i) const { return at[0] > 0 ? at[i] / at[0] : 0; }

  double at[N] = {};
};

// Moves in as few accesses as its size allows.
template <typename T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  T at[N];
};

template <typename T, int N>
STILLVOX_HOST_DEVICE void StoreAs(const float (&values)[N], void* array, int64_t offset) {
  Vector<T, N> vector;
  STILLVOX_UNROLL
  for (int i = 0; i < N; ++i) vector.at[i] = static_cast<T>(values[i]);
  *reinterpret_cast<Vector<T, N>*>(static_cast<T*>(array) + offset) = vector;
}

template <typename T, int N>
STILLVOX_HOST_DEVICE Vector<float, N> LoadAs(const void* array, int64_t offset) {
  const auto vector = *reinterpret_cast<const Vector<T, N>*>(static_cast<const T*>(array) + offset);
  Vector<float, N> values;
  STILLVOX_UNROLL
  for (int i = 0; i < N; ++i) values.at[i] = static_cast<float>(vector.at[i]);
  return values;
}

struct TileState {
  STILLVOX_HOST_DEVICE bool has_rough_background() const { return has_ripple || has_wild_values; }

  Tile tile;

  // Whether it has an imaginary part.
  bool complex = false;
  // Decided, and 1 for a complex tile.
  int coils = 0;
  // Whether it was found to be the negative of a magnitude.
  bool negated = false;
  // What its background holds, judged by the tissue's roughness. That is 0 without tissue.
  bool has_ripple = false;
  bool has_wild_values = false;
  float tissue_roughness = 0;
  // The mean log energy of the cells. Votes are relative to it, so they keep their precision.
  float reference = 0;
  // What is added to each cell's smoothed votes.
  Pair prior = {};
  // Sigma over the g-factor.
  float g_level = 0;
  // Takes a voxel to the UNet's units. It is negative if the tile is mostly negative.
  float gain = 0;
  // The tissue's sigma in those units.
  float typical = 0;
  // In its phase, from 0 to 1. With none it is denoised as its magnitude is, and keeps its phase.
  float trust = 0;

  // On CUDA, counts the chunks of the running pass that have stored their sums.
  unsigned arrivals = 0;
};

// Of a cell's live voxels.
struct alignas(16) Cell {
  // Their share of the cell.
  float coverage;
  // The mean absolute value, and the mean over that.
  float level;
  float polarity;
  // The mean and the largest absolute detail.
  float roughness;
  float peak;
  // The filters' mean energy, and their mean log energy.
  float mean_energy;
  float log_energy;
  // The coverage, or 0 if there is no energy.
  float usable;
};

struct alignas(8) Complex {
  float real;
  float imag;
};

STILLVOX_HOST_DEVICE Point PointAt(const TileExtent& extent, int offset) {
  const int row = offset / extent.x;
  return {offset % extent.x, row % extent.y, row / extent.y};
}

// Every array has one tile's entries after another's.
struct Work {
  STILLVOX_HOST_DEVICE int64_t QuadIndex(int tile, int quad) const {
    return int64_t{tile} * Count(quads) + quad;
  }
  // One of the 16 quads of the cell at `p`.
  STILLVOX_HOST_DEVICE static Point RowOfCell(const Point& p, int row) {
    return {p.x, p.y * kCell + row % kCell, p.z * kCell + row / kCell};
  }
  STILLVOX_HOST_DEVICE int64_t QuadIndex(int tile, const Point& p) const {
    return QuadIndex(tile, Offset(quads, p.x, p.y, p.z));
  }
  STILLVOX_HOST_DEVICE int64_t CellIndex(int tile, int cell) const {
    return int64_t{tile} * Count(cells) + cell;
  }
  // Where a cell's channels start in the cell network's arrays.
  STILLVOX_HOST_DEVICE int64_t ChannelsOf(int tile, const Point& p) const {
    return (int64_t{tile} * Count(padded_cells) + Offset(padded_cells, p.x, p.y, p.z)) *
           kCellChannels;
  }
  // One of the 9 rows of the image around the quad at `p`.
  STILLVOX_HOST_DEVICE Row RowAround(int tile, const Point& p, int row) const {
    return {
        image + QuadIndex(tile, 0), padded, {p.x, p.y + row % 3 - 1, p.z + row / 3 - 1}, kAbsent};
  }

  int tiles;
  // `quads` counts quads along x, and voxels along y and z.
  TileExtent extent, padded, quads, cells, padded_cells;
  bool complex;
  int smoothing;
  const Vector<float, kFilters>* filters;
  TileSummary* summaries;

  // The arguments of the running call.
  NetworkInputs inputs;
  const void* answers;
  Noise noise;

  TileState* states;
  // Each chunk's sums.
  double* chunk_sums;
  // Padded, and in the image's units. Of a complex tile this is the magnitude.
  Quad* image;
  // A byte for each voxel of a quad, the first lowest.
  uint32_t* flags;
  // A voxel less the mean of the live ones around it, and then in the same memory its sigma.
  Quad* detail;
  Quad* sigma;
  Cell* cell_values;
  bool* wild_cells;
  // A cell's weight times its vote, and that weight, which the smoothing passes back and forth.
  Pair* votes[2];
  float* cell_sigma;
  // High where a cell is bright beside both its sigma and its own roughness.
  float* tissue_weights;
  // Only in a complex batch, for each padded voxel. The smoothed phasors end in the first of
  // theirs.
  Complex* phasors;
  Complex* phase_steps;
  Complex* smoothed[2];
};

enum class Stage { kMeasure, kPrepare, kFinish };

// Both take a checked batch. `states`, unless empty, is first copied to the workspace.
void RunOnCpu(Stage stage, const Work& work, std::span<const TileState> states);
Status RunOnCuda(Stage stage, const Work& work, std::span<const TileState> states,
                 CUstream_st* stream);

}  // namespace stillvox::kernels::adaptive

#endif  // STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_WORK_H_
