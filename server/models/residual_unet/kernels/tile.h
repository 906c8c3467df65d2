// What a residual_unet model does to a batch of tiles before and after its UNet. docs/models.md
// gives the steps, and models/stillvox_models/denoiser.py does the same arithmetic.
//
// Results are the same bits on every run, and a tile's do not depend on the other tiles. Calls are
// thread-safe. The UNet's type is float32 on the CPU and float16 on CUDA.
#ifndef STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_TILE_H_
#define STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_TILE_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/common/types.h"
#include "server/models/residual_unet/kernels/estimator.h"
#include "server/models/tiles/tile_extent.h"

namespace stillvox::kernels {

// Its arrays are (z, y, x) without padding, in the image's units, and need no alignment. On CUDA
// they lie in device memory or in page-locked host memory.
struct Tile {
  // Finite. FinishTiles replaces it with the denoised tile.
  float* image = nullptr;
  // The noise level is `sigma_map` if that is given, else `sigma` if that is positive, and is
  // otherwise estimated.
  const float* sigma_map = nullptr;
  float sigma = 0;
  bool rician = false;
  // Exact zeros are ordinary values instead of background.
  bool raw = false;
  // Optional. PrepareTiles writes each voxel's sigma here. It may be `sigma_map`.
  float* applied_sigma = nullptr;
};

struct TileBatch {
  static constexpr int kMaxTiles = 65535;
  // The sides of the estimator's cells and of a mask's bricks.
  static constexpr int kCell = 4;
  static constexpr int kBrick = 8;
  static constexpr int kFeatures = 4;
  static constexpr int kConditions = 3;

  TileExtent extent;
  // What the UNet sees: whole cells, and under 2^31 voxels.
  TileExtent padded;
  // This list and `bricks` are in host memory, and are not read after a call has returned.
  std::span<const Tile> tiles;
  // Optional: for one tile after another, a byte for each brick of `padded`, x fastest. A brick
  // that has 0 counts as outside the tile. Its image is not read, and its result is 0.
  std::span<const uint8_t> bricks;
  Estimator estimator;
  // TileWorkspaceBytes, aligned to 16. It carries the batch from PrepareTiles to FinishTiles.
  void* workspace = nullptr;
};

// Of the voxels that are neither background nor in a dead brick. The mean of none is 0.
struct TileSummary {
  double mean_sigma = 0;
  int64_t live_voxels = 0;
};

struct PreparedTiles {
  // (tiles, z, y, x, kFeatures) over the padded extent, in the UNet's type and aligned to 16 bytes.
  // They are 0 wherever a voxel is not live.
  void* features = nullptr;
  // (tiles, kConditions): the noise level, and 1 or 0 for Rician noise and for an estimated sigma.
  float* conditions = nullptr;
  // (tiles)
  TileSummary* summaries = nullptr;
};

size_t TileWorkspaceBytes(const TileBatch& batch, Executor executor);

Status PrepareTiles(const TileBatch& batch, const PreparedTiles& prepared, Executor executor);

// `noise` is the UNet's answer, (tiles, z, y, x) over the padded extent and aligned to 16 bytes.
// Only its live voxels count, so it may be null if there are none.
Status FinishTiles(const TileBatch& batch, const void* noise, Executor executor);

}  // namespace stillvox::kernels

#endif  // STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_TILE_H_
