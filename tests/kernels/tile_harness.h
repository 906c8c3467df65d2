// Runs the kernels of the residual_unet model on either executor, from and to host vectors.
#ifndef STILLVOX_TESTS_KERNELS_TILE_HARNESS_H_
#define STILLVOX_TESTS_KERNELS_TILE_HARNESS_H_

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "kernels/common/cpu_scalar.h"
#include "server/models/residual_unet/kernels/tile.h"
#include "tests/kernels/executor_memory.h"

namespace stillvox::kernels {

struct TileInput {
  std::vector<float> image;
  std::vector<float> sigma_map;
  float sigma = 0;
  bool rician = false;
  bool raw = false;
  std::vector<uint8_t> bricks;
};

struct TileOutput {
  bool operator==(const TileOutput&) const = default;

  std::vector<float> features, conditions, applied_sigma, denoised;
  double mean_sigma = 0;
  int64_t live_voxels = 0;
};

inline int Voxels(const TileExtent& extent) { return extent.x * extent.y * extent.z; }

inline std::vector<std::byte> RandomEstimator(const EstimatorShape& shape, Executor executor) {
  std::vector<std::vector<float>> tensors;
  const auto matrix = [&](int rows, int columns) {
    const float deviation = 0.5F / std::sqrt(static_cast<float>(columns));
    return tensors.emplace_back(Normal(rows * columns, 0, deviation, tensors.size())).data();
  };
  const int channels = shape.channels;
  return PackEstimator(shape,
                       {matrix(shape.filters, 64),
                        matrix(channels, shape.filters + 3),
                        matrix(channels, 1),
                        {matrix(channels, 27 * channels), matrix(channels, 27 * channels)},
                        matrix(2, channels),
                        matrix(2, 1)},
                       executor);
}

// T is the UNet's type. In place of a UNet, the noise is the third feature, or NaN where that is 0.
template <typename T>
std::vector<TileOutput> RunTilesAs(const std::vector<TileInput>& inputs, const TileExtent& extent,
                                   const EstimatorShape& shape, Executor executor) {
  Memory memory(executor);
  std::vector<Tile> tiles;
  std::vector<uint8_t> bricks;
  for (const TileInput& input : inputs) {
    float* map = memory.Put(input.sigma_map);
    tiles.push_back({memory.Put(input.image), map, input.sigma, input.rician, input.raw,
                     map != nullptr ? map : memory.Poisoned<float>(Voxels(extent))});
    bricks.insert(bricks.end(), input.bricks.begin(), input.bricks.end());
  }
  TileBatch batch = {extent,
                     InCells(extent),
                     tiles,
                     bricks,
                     {shape, memory.Put(RandomEstimator(shape, executor))}};
  batch.workspace = memory.Poisoned<std::byte>(TileWorkspaceBytes(batch, executor));
  const size_t padded = Voxels(batch.padded);
  T* features = memory.Poisoned<T>(tiles.size() * padded * 4);
  constexpr size_t kConditions = TileBatch::kConditions;
  const PreparedTiles prepared = {features, memory.Poisoned<float>(tiles.size() * kConditions),
                                  memory.Poisoned<TileSummary>(tiles.size())};
  EXPECT_EQ(PrepareTiles(batch, prepared, executor).message(), "");

  const std::vector<T> values = memory.Get(features, tiles.size() * padded * 4);
  std::vector<T> noise(tiles.size() * padded);
  for (size_t i = 0; i < noise.size(); ++i) {
    noise[i] = values[4 * i + 2] == 0 ? static_cast<T>(NAN) : values[4 * i + 2];
  }
  EXPECT_EQ(FinishTiles(batch, memory.Put(noise), executor).message(), "");

  std::vector<TileOutput> outputs;
  outputs.reserve(tiles.size());
  for (size_t i = 0; i < tiles.size(); ++i) {
    const TileSummary summary = memory.Get(prepared.summaries + i, 1)[0];
    outputs.push_back({{values.begin() + i * padded * 4, values.begin() + (i + 1) * padded * 4},
                       memory.Get(prepared.conditions + kConditions * i, kConditions),
                       memory.Get(tiles[i].applied_sigma, Voxels(extent)),
                       memory.Get(tiles[i].image, Voxels(extent)),
                       summary.mean_sigma,
                       summary.live_voxels});
  }
  return outputs;
}

inline std::vector<TileOutput> RunTiles(const std::vector<TileInput>& inputs,
                                        const TileExtent& extent, Executor executor,
                                        const EstimatorShape& shape = {16, 32, 5}) {
  return executor.cuda ? RunTilesAs<cpu::Half>(inputs, extent, shape, executor)
                       : RunTilesAs<float>(inputs, extent, shape, executor);
}

}  // namespace stillvox::kernels

#endif  // STILLVOX_TESTS_KERNELS_TILE_HARNESS_H_
