// What an adaptive_unet model does to a batch of tiles around its two networks. docs/models.md
// gives the steps, and models/stillvox_models/adaptive does the same arithmetic.
//
// A batch goes through MeasureCells, the cell network, PrepareTiles, the UNet and FinishTiles.
// Results are the same bits on every run, and a tile's do not depend on the other tiles. Calls are
// thread-safe. The networks' type is float32 on the CPU and float16 on CUDA. Their arrays have the
// channels last, and are aligned to 16 bytes.
#ifndef STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_TILE_H_
#define STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_TILE_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/common/types.h"
#include "server/models/tiles/tile_extent.h"

namespace stillvox::kernels::adaptive {

inline constexpr int kFilters = 24;
inline constexpr int kFilterTaps = 64;
// The cell network's channels at both ends, and its conditions.
inline constexpr int kCellChannels = 32;
inline constexpr int kCellConditions = 2;
// The noise's autocorrelation is read at three lags along each axis.
inline constexpr int kCorrelations = 9;
// The UNet's features, of which a complex tile has as many again, and its conditions.
inline constexpr int kFeatures = 4;
inline constexpr int kConditions = 5 + kCorrelations;

// Its arrays are (z, y, x) without padding, and need no alignment. On CUDA they lie in device
// memory. A voxel is inside if it is finite, and no array below has 0 for it. The others have no
// effect on any result, and stay as they are.
struct Tile {
  static constexpr int kGaussian = 0;
  // The tile's values decide between Gaussian noise and one coil, whose image may be negated.
  static constexpr int kUndecided = -1;

  // FinishTiles replaces it with the denoised tile. In a complex batch the imaginary parts follow.
  float* image = nullptr;
  // Optional.
  const uint8_t* mask = nullptr;
  // The noise level is `sigma_map` if that is given, else `sigma` if that is positive, else an
  // estimated multiple of `g_factor` if that is given, and is otherwise estimated throughout.
  const float* sigma_map = nullptr;
  float sigma = 0;
  const float* g_factor = nullptr;
  // Multiplies it, whichever it is.
  float sigma_scale = 1;
  // Of a real tile: how many images it is the root sum of squares of, or one of the above.
  int coils = kUndecided;
  // Flat regions, zeros and wild values are ordinary values instead of background.
  bool raw = false;
  // The UNet is told of white noise of that sigma, whatever spectrum and level the tile shows.
  bool white_noise = false;
  // Optional. PrepareTiles writes each voxel's sigma here, and 0 unless it is inside. It may be
  // `sigma_map` or `g_factor`.
  float* applied_sigma = nullptr;
};

struct TileSummary {
  // Over the voxels that are inside and not background. The mean of none is 0.
  double mean_sigma = 0;
  int32_t live_voxels = 0;
  // Whether the noise was taken for a real magnitude's.
  bool is_magnitude = false;
};

struct Batch {
  static constexpr int kMaxTiles = 65535;

  TileExtent extent;
  // What the UNet sees: whole cells of 4 voxels a side, and under 2^30 voxels.
  TileExtent padded;
  // What the cell network sees, in cells: at least those of `padded`.
  TileExtent padded_cells;
  // A tile whose imaginary parts inside are all 0 is still treated as a real one.
  bool complex = false;
  // In host memory, and not read after a call has returned.
  std::span<const Tile> tiles;
  // (kFilterTaps, kFilters), aligned to 16 bytes.
  const float* filters = nullptr;
  // The side, in cells, of the box that the cells' votes are averaged over twice. Odd.
  int smoothing = 1;
  // (tiles). MeasureCells writes all but the mean sigma, and PrepareTiles that.
  TileSummary* summaries = nullptr;
  // WorkspaceBytes, aligned to 16. It carries the batch from each call to the next.
  void* workspace = nullptr;
};

struct NetworkInputs {
  // They are 0 wherever there is nothing live.
  void* features = nullptr;
  float* conditions = nullptr;
  // Only for the UNet, in a complex batch.
  void* complex_features = nullptr;
};

// The UNet's answers, each (tiles, z, y, x) over the padded extent. Only their live voxels count.
struct Noise {
  const void* of_value = nullptr;
  // Only in a complex batch: along and across the phase reference.
  const void* along = nullptr;
  const void* across = nullptr;
};

size_t WorkspaceBytes(const Batch& batch);

// Writes (tiles, padded cells, kCellChannels) features and (tiles, kCellConditions) conditions.
Status MeasureCells(const Batch& batch, const NetworkInputs& inputs, Executor executor);

// `answers` is the cell network's, in the shape of its features. Writes (tiles, padded voxels,
// kFeatures) features and (tiles, kConditions) conditions.
Status PrepareTiles(const Batch& batch, const void* answers, const NetworkInputs& inputs,
                    Executor executor);

// It changes only live voxels, so a batch that has none can do without it.
Status FinishTiles(const Batch& batch, const Noise& noise, Executor executor);

}  // namespace stillvox::kernels::adaptive

#endif  // STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_TILE_H_
