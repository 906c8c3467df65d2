// A batch's workspace and the estimator's packed weights, as the CPU and CUDA passes see them.
#ifndef STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_WORK_H_
#define STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_WORK_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/common/types.h"
#include "server/models/residual_unet/kernels/tile.h"
#include "server/models/tiles/quads.h"

namespace stillvox::kernels::tile {

static_assert(kCell == TileBatch::kCell);
inline constexpr int kBrick = TileBatch::kBrick;
// Sums are taken over chunks of this many quads, and then over a tile's chunks.
inline constexpr int kChunk = 1024;
// The estimator's widths are padded, with weights of 0, to whole blocks.
inline constexpr int kFilterBlock = 16;
inline constexpr int kChannelBlock = 32;
inline constexpr int kFilterTaps = 64;
inline constexpr int kTaps = 27;
// What the estimator mixes beside the filters' energies: level, coverage, noise model and a 1.
inline constexpr int kExtraInputs = 4;

// A double holds the square of any float, so no intensity scale needs a pass of its own.
struct alignas(16) Sums {
  STILLVOX_HOST_DEVICE void Add(const Sums& other) {
    first += other.first;
    second += other.second;
  }

  double first = 0;
  double second = 0;
};

struct TileState {
  STILLVOX_HOST_DEVICE bool estimates() const {
    return tile.sigma_map == nullptr && !(tile.sigma > 0);
  }

  Tile tile;
  int live_voxels = 0;
  // The root mean square of the live voxels, and its inverse.
  float rms = 0;
  float scale = 0;
  // The mean of sigma over rms.
  float typical = 0;
  // On CUDA, counts the chunks of the running pass that have stored their sums.
  unsigned arrivals = 0;
};

// Where each part of the packed weights starts, in floats.
struct PackedLayout {
  STILLVOX_HOST_DEVICE int inputs() const { return shape.filters + kExtraInputs; }
  STILLVOX_HOST_DEVICE int filter_blocks() const { return CeilDiv(shape.filters, kFilterBlock); }
  STILLVOX_HOST_DEVICE int channel_blocks() const { return CeilDiv(shape.channels, kChannelBlock); }
  STILLVOX_HOST_DEVICE int width() const { return channel_blocks() * kChannelBlock; }

  // (kFilterTaps, kFilterBlock)
  STILLVOX_HOST_DEVICE int filters(int block) const { return block * kFilterTaps * kFilterBlock; }
  // (inputs, width)
  STILLVOX_HOST_DEVICE int mix() const { return filters(filter_blocks()); }
  // (2, width), and then the two biases
  STILLVOX_HOST_DEVICE int head() const { return mix() + inputs() * width(); }
  STILLVOX_HOST_DEVICE int head_bias() const { return head() + 2 * width(); }
  // Both, in the UNet's type, as square blocks: (in, out) on the CPU and (out, in) on CUDA.
  STILLVOX_HOST_DEVICE int convolutions() const { return head_bias() + kChannelBlock; }
  // Where such a block starts among them, in their elements.
  STILLVOX_HOST_DEVICE int block(int layer, int out_block, int tap, int in_block) const {
    const int blocks = channel_blocks();
    return (((layer * blocks + out_block) * kTaps + tap) * blocks + in_block) * kChannelBlock *
           kChannelBlock;
  }

  EstimatorShape shape;
};

// Every array has one tile's entries after another's.
struct Work {
  // x counts quads, and y and z voxels.
  STILLVOX_HOST_DEVICE Point QuadAt(int quad) const {
    const int row = quad / cells.x;
    return {quad % cells.x, row % padded.y, row / padded.y};
  }
  STILLVOX_HOST_DEVICE Point CellAt(int cell) const {
    const int row = cell / cells.x;
    return {cell % cells.x, row % cells.y, row / cells.y};
  }
  STILLVOX_HOST_DEVICE int64_t QuadIndex(int tile, int quad) const {
    return int64_t{tile} * quad_count + quad;
  }
  STILLVOX_HOST_DEVICE int64_t CellIndex(int tile, int cell) const {
    return int64_t{tile} * cell_count + cell;
  }

  int tiles;
  TileExtent extent, padded, cells, bricks;
  // In one tile.
  int quad_count, chunk_count, cell_count, brick_count;

  TileState* states;
  // Null without a mask.
  uint8_t* live_bricks;
  Sums* chunk_sums;
  // Padded, and in the image's units.
  Quad* image;
  Quad* sigma;

  // The rest is null unless a tile has its sigma estimated.
  PackedLayout layout;
  const float* weights;
  // (cells, width): the residual stream, and in the UNet's type what each convolution reads.
  float* hidden;
  void* rectified[2];
  // A cell's typical log energy and its coverage; later its trust times its log sigma, and that
  // trust, which the smoothing passes back and forth.
  Pair* votes[2];
  // Over rms.
  float* cell_sigma;
};

// All take checked batches. The estimator runs between the load and the sigma pass.
void PrepareOnCpu(const Work& work, const PreparedTiles& prepared);
void EstimateOnCpu(const Work& work);
void FinishOnCpu(const Work& work, const void* noise);

// `head` is what the workspace starts with: the states and the bricks.
Status PrepareOnCuda(const Work& work, std::span<const std::byte> head,
                     const PreparedTiles& prepared, CUstream_st* stream);
void EstimateOnCuda(const Work& work, CUstream_st* stream);
Status FinishOnCuda(const Work& work, const void* noise, CUstream_st* stream);

}  // namespace stillvox::kernels::tile

#endif  // STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_WORK_H_
