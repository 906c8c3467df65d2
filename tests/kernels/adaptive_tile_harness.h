// Runs the kernels of the adaptive_unet model on either executor, from and to host vectors.
#ifndef STILLVOX_TESTS_KERNELS_ADAPTIVE_TILE_HARNESS_H_
#define STILLVOX_TESTS_KERNELS_ADAPTIVE_TILE_HARNESS_H_

#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "kernels/common/cpu_scalar.h"
#include "server/models/adaptive_unet/kernels/tile.h"
#include "tests/kernels/executor_memory.h"

namespace stillvox::kernels::adaptive {

struct TileInput {
  // A complex one is twice as long.
  std::vector<float> image;
  std::vector<uint8_t> mask;
  std::vector<float> sigma_map;
  std::vector<float> g_factor;
  // All but its arrays.
  Tile settings;
};

struct TileOutput {
  // In the order in which they are made.
  std::vector<std::pair<std::string, std::vector<float>>> Stages() const {
    return {{"live voxels", {static_cast<float>(summary.live_voxels)}},
            {"cell conditions", cell_conditions},
            {"cell features", cell_features},
            {"sigma", sigma},
            {"mean sigma", {static_cast<float>(summary.mean_sigma)}},
            {"conditions", conditions},
            {"features", features},
            {"complex features", complex_features},
            {"denoised", denoised}};
  }

  std::vector<float> cell_features, cell_conditions, sigma, features, conditions, complex_features,
      denoised;
  TileSummary summary;
};

// An array with the same number of values for each tile.
template <typename T>
struct BatchArray {
  BatchArray(Memory& memory, size_t tiles, size_t values)
      : memory(memory), values(values), data(memory.Poisoned<T>(tiles * values)) {}

  std::vector<float> Of(size_t tile) const {
    if (values == 0) return {};
    const std::vector<T> own = memory.Get(data + tile * values, values);
    return {own.begin(), own.end()};
  }

  Memory& memory;
  size_t values;
  T* data;
};

// In place of a network: the same answers for every tile, which float16 holds exactly.
template <typename T>
const T* Answers(Memory& memory, size_t tiles, size_t values, unsigned seed) {
  const std::vector<float> normal = Normal(values, 0, 32, seed);
  std::vector<T> answers(tiles * values);
  for (size_t i = 0; i < answers.size(); ++i)
    answers[i] = static_cast<T>(std::round(normal[i % values]) / 64);
  return memory.Put(answers);
}

// T is the networks' type.
template <typename T>
std::vector<TileOutput> RunTilesAs(const std::vector<TileInput>& inputs, const TileExtent& extent,
                                   Executor executor) {
  Memory memory(executor);
  const size_t count = inputs.size();
  std::vector<Tile> tiles;
  for (const TileInput& input : inputs) {
    Tile& tile = tiles.emplace_back(input.settings);
    float* sigma_map = memory.Put(input.sigma_map);
    float* g_factor = memory.Put(input.g_factor);
    tile.image = memory.Put(input.image);
    tile.mask = memory.Put(input.mask);
    tile.sigma_map = sigma_map;
    tile.g_factor = g_factor;
    tile.applied_sigma = sigma_map != nullptr ? sigma_map : g_factor;
    if (tile.applied_sigma == nullptr) tile.applied_sigma = memory.Poisoned<float>(Count(extent));
  }
  const TileExtent coarse = InUnits(extent, 8);
  Batch batch = {.extent = extent,
                 .padded = InCells(extent),
                 .padded_cells = {2 * coarse.x, 2 * coarse.y, 2 * coarse.z},
                 .complex = std::ssize(inputs[0].image) > Count(extent),
                 .tiles = tiles,
                 .filters = memory.Put(Normal(size_t{kFilterTaps} * kFilters, 0, 0.125F, 1)),
                 .smoothing = 3,
                 .summaries = memory.Poisoned<TileSummary>(count)};
  batch.workspace = memory.Poisoned<std::byte>(WorkspaceBytes(batch));

  const size_t voxels = Count(batch.padded);
  const BatchArray<T> cell_features(memory, count,
                                    size_t{kCellChannels} * Count(batch.padded_cells));
  const BatchArray<float> cell_conditions(memory, count, kCellConditions);
  const BatchArray<T> features(memory, count, voxels * kFeatures);
  const BatchArray<T> complex_features(memory, count, batch.complex ? voxels * kFeatures : 0);
  const BatchArray<float> conditions(memory, count, kConditions);
  EXPECT_EQ(MeasureCells(batch, {cell_features.data, cell_conditions.data}, executor).message(),
            "");
  EXPECT_EQ(PrepareTiles(batch, Answers<T>(memory, count, cell_features.values, 2),
                         {features.data, conditions.data, complex_features.data}, executor)
                .message(),
            "");
  const Noise noise = {Answers<T>(memory, count, voxels, 3), Answers<T>(memory, count, voxels, 4),
                       Answers<T>(memory, count, voxels, 5)};
  EXPECT_EQ(FinishTiles(batch, noise, executor).message(), "");

  std::vector<TileOutput> outputs;
  outputs.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    outputs.push_back({cell_features.Of(i), cell_conditions.Of(i),
                       memory.Get(tiles[i].applied_sigma, Count(extent)), features.Of(i),
                       conditions.Of(i), complex_features.Of(i),
                       memory.Get(tiles[i].image, inputs[i].image.size()),
                       memory.Get(batch.summaries + i, 1)[0]});
  }
  return outputs;
}

inline std::vector<TileOutput> RunTiles(const std::vector<TileInput>& inputs,
                                        const TileExtent& extent, Executor executor) {
  return executor.cuda ? RunTilesAs<cpu::Half>(inputs, extent, executor)
                       : RunTilesAs<float>(inputs, extent, executor);
}

}  // namespace stillvox::kernels::adaptive

#endif  // STILLVOX_TESTS_KERNELS_ADAPTIVE_TILE_HARNESS_H_
