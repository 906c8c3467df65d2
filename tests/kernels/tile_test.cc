// The promises of tile.h. tests/models/test_network.py holds its values to Python's.
#include "server/models/residual_unet/kernels/tile.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>
#include <vector>

#include "tests/kernels/tile_harness.h"

namespace stillvox::kernels {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;

// Several chunks, and no side in whole cells.
constexpr TileExtent kExtent = {27, 22, 13};

// Every kind of sigma under every kind of background. Each has a blank slab and stray zeros.
std::vector<TileInput> EveryKind(const TileExtent& extent) {
  const int voxels = Voxels(extent);
  std::vector<TileInput> inputs;
  for (int i = 0; i < 9; ++i) {
    TileInput input = {Normal(voxels, 100.0F * (i + 1), 30, i)};
    std::fill_n(input.image.begin(), voxels / 5, 0.0F);
    for (int v = 5; v < voxels; v += 11 + i) input.image[v] = -0.0F;
    if (i % 3 == 1) input.sigma = 25;
    if (i % 3 == 2) input.sigma_map = Normal(voxels, 30, 3, i + 9);
    input.rician = i / 3 == 1;
    input.raw = i / 3 == 2;
    inputs.push_back(std::move(input));
  }
  return inputs;
}

class TileTest : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (executor_.cuda && !HasGpu()) GTEST_SKIP() << "no GPU";
  }

  TileOutput RunOne(const TileInput& input, const TileExtent& extent = kExtent) const {
    return RunTiles({input}, extent, executor_)[0];
  }

  const Executor executor_ = {.cuda = GetParam()};
};

INSTANTIATE_TEST_SUITE_P(, TileTest, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "cuda" : "cpu"; });

TEST_P(TileTest, BitsDoNotDependOnBatchMates) {
  for (const TileExtent& extent : {kExtent, {1, 1, 1}, {3, 41, 1}}) {
    const std::vector<TileInput> inputs = EveryKind(extent);
    const std::vector<TileOutput> together = RunTiles(inputs, extent, executor_);
    for (size_t i = 0; i < inputs.size(); ++i) {
      EXPECT_TRUE(RunOne(inputs[i], extent) == together[i]) << "tile " << i;
    }
  }
}

TEST_P(TileTest, ConditionsSayWhichNoiseAndWhetherSigmaIsEstimated) {
  for (const TileInput& input : EveryKind(kExtent)) {
    const std::vector<float> conditions = RunOne(input).conditions;
    EXPECT_EQ(conditions[1], input.rician ? 1 : 0);
    EXPECT_EQ(conditions[2], input.sigma == 0 && input.sigma_map.empty() ? 1 : 0);
  }
}

TEST_P(TileTest, ZerosAreBackgroundByTheNoiseModel) {
  // A lone zero, a pair, a diagonal of three of which only the middle one has two neighbours, and
  // a row of four of which the middle two have.
  TileInput input = {std::vector<float>(Voxels(kExtent), 7), {}, 2};
  const auto at = [](int x, int y, int z) { return (z * kExtent.y + y) * kExtent.x + x; };
  for (const int voxel : {at(0, 0, 0), at(26, 3, 0), at(26, 4, 0), at(3, 3, 3), at(4, 4, 4),
                          at(5, 5, 5), at(8, 9, 9), at(9, 9, 9), at(10, 9, 9), at(11, 9, 9)}) {
    input.image[voxel] = 0;
  }
  const TileOutput gaussian = RunOne(input);
  EXPECT_EQ(gaussian.live_voxels, Voxels(kExtent) - 3);
  EXPECT_EQ(gaussian.mean_sigma, 2);
  EXPECT_EQ(gaussian.denoised[at(4, 4, 4)], 0);
  EXPECT_NEAR(gaussian.denoised[at(3, 3, 3)], -2, 1e-5);
  EXPECT_NEAR(gaussian.denoised[at(20, 20, 12)], 5, 1e-5);
  input.rician = true;
  EXPECT_EQ(RunOne(input).live_voxels, Voxels(kExtent) - 10);
  input.raw = true;
  const TileOutput raw = RunOne(input);
  EXPECT_EQ(raw.live_voxels, Voxels(kExtent));
  EXPECT_EQ(raw.denoised[at(3, 3, 3)], 0) << "a Rician result is never negative";
}

TEST_P(TileTest, ResultsScaleExactlyWithTheImage) {
  const std::vector<TileInput> inputs = EveryKind(kExtent);
  const std::vector<TileOutput> plain = RunTiles(inputs, kExtent, executor_);
  for (const int power : {-110, 110}) {
    const auto scale = [](std::vector<float>& values, int by) {
      for (float& value : values) value = std::ldexp(value, by);
    };
    std::vector<TileInput> scaled = inputs;
    for (TileInput& input : scaled) {
      scale(input.image, power);
      scale(input.sigma_map, power);
      input.sigma = std::ldexp(input.sigma, power);
    }
    std::vector<TileOutput> outputs = RunTiles(scaled, kExtent, executor_);
    for (TileOutput& output : outputs) {
      scale(output.denoised, -power);
      scale(output.applied_sigma, -power);
      output.mean_sigma = std::ldexp(output.mean_sigma, -power);
    }
    EXPECT_TRUE(outputs == plain) << "2^" << power;
  }
}

TEST_P(TileTest, TheEndsOfFloat32GiveFiniteResults) {
  const auto is_finite = ::testing::Truly([](float value) { return std::isfinite(value); });
  for (const float size : {0.0F, FLT_TRUE_MIN, FLT_MAX}) {
    std::vector<TileInput> inputs = EveryKind({5, 6, 7});
    for (TileInput& input : inputs) {
      for (float& voxel : input.image) voxel = std::copysign(size, std::sin(voxel));
    }
    for (const TileOutput& output : RunTiles(inputs, {5, 6, 7}, executor_)) {
      for (const auto* values :
           {&output.features, &output.conditions, &output.applied_sigma, &output.denoised}) {
        EXPECT_THAT(*values, Each(is_finite)) << size;
      }
      EXPECT_LE(output.mean_sigma, FLT_MAX);
    }
  }
}

TEST_P(TileTest, DeadBricksAreOutsideTheTile) {
  // Of kExtent's 4x3x2 bricks, each tile keeps others, and the first none.
  std::vector<TileInput> inputs = EveryKind(kExtent);
  std::vector<TileInput> spoiled;
  const auto is_dead = [&](int tile, int x, int y, int z) {
    return inputs[tile].bricks[(z / 8 * 3 + y / 8) * 4 + x / 8] == 0;
  };
  const auto for_each_voxel = [](const auto& visit) {
    for (int v = 0; v < Voxels(kExtent); ++v) {
      visit(v, v % kExtent.x, v / kExtent.x % kExtent.y, v / kExtent.x / kExtent.y);
    }
  };
  for (int i = 0; i < std::ssize(inputs); ++i) {
    for (int brick = 0; brick < 24; ++brick) inputs[i].bricks.push_back(brick % (i + 1));
    TileInput& copy = spoiled.emplace_back(inputs[i]);
    for_each_voxel([&](int v, int x, int y, int z) {
      if (is_dead(i, x, y, z)) copy.image[v] = NAN;
    });
  }
  const std::vector<TileOutput> outputs = RunTiles(inputs, kExtent, executor_);
  EXPECT_EQ(outputs[0].live_voxels, 0);
  const TileExtent padded = InCells(kExtent);
  for (int i = 0; i < std::ssize(inputs); ++i) {
    EXPECT_TRUE(RunOne(spoiled[i]) == outputs[i]) << "tile " << i;
    int kept = 0;
    int touched = 0;
    for_each_voxel([&](int v, int x, int y, int z) {
      const float* features = &outputs[i].features[4 * ((z * padded.y + y) * padded.x + x)];
      if (is_dead(i, x, y, z)) {
        touched += outputs[i].denoised[v] != 0 || std::count(features, features + 4, 0) != 4;
      } else {
        kept += inputs[i].raw || inputs[i].image[v] != 0;
      }
    });
    EXPECT_EQ(touched, 0);
    if (inputs[i].raw || inputs[i].rician) {
      EXPECT_EQ(outputs[i].live_voxels, kept);
    }
  }
}

// NaN if either has one.
float LargestError(const std::vector<float>& values, const std::vector<float>& wanted, float unit) {
  float largest = 0;
  for (size_t i = 0; i < wanted.size() && !std::isnan(largest); ++i) {
    const float error = std::abs(values[i] - wanted[i]) / (std::abs(wanted[i]) + unit);
    if (!(error <= largest)) largest = error;
  }
  return largest;
}

TEST(TileTwinsTest, CudaAgreesWithTheCpu) {
  if (!HasGpu()) GTEST_SKIP() << "no GPU";
  const std::pair<TileExtent, EstimatorShape> cases[] = {
      {kExtent, {16, 32, 5}},    {{64, 40, 36}, {16, 32, 9}}, {{1, 1, 1}, {1, 1, 1}},
      {{1, 90, 7}, {5, 40, 63}}, {{150, 1, 2}, {35, 7, 3}},   {{9, 6, 10}, {256, 256, 3}}};
  for (const auto& [extent, shape] : cases) {
    const std::vector<TileInput> inputs = EveryKind(extent);
    const auto cpu = RunTiles(inputs, extent, Executor::Cpu(), shape);
    const auto cuda = RunTiles(inputs, extent, Executor::Cuda(nullptr), shape);
    for (size_t i = 0; i < inputs.size(); ++i) {
      SCOPED_TRACE(::testing::Message() << shape.channels << " channels, tile " << i);
      // The features and the estimator's convolutions are rounded to 11 bits.
      EXPECT_LT(LargestError(cuda[i].features, cpu[i].features, 1), 2e-3);
      EXPECT_LT(LargestError(cuda[i].conditions, cpu[i].conditions, 1), 1e-3);
      EXPECT_LT(LargestError(cuda[i].applied_sigma, cpu[i].applied_sigma, 0), 2e-3);
      EXPECT_LT(LargestError(cuda[i].denoised, cpu[i].denoised, 3 * cpu[i].mean_sigma), 2e-3);
      EXPECT_NEAR(cuda[i].mean_sigma, cpu[i].mean_sigma, 1e-3 * cpu[i].mean_sigma);
      EXPECT_EQ(cuda[i].live_voxels, cpu[i].live_voxels);
    }
  }
}

TEST(TileArgumentsTest, BadBatchesAreRefused) {
  alignas(16) float memory[4] = {};
  const Tile tiles[] = {{.image = memory}};
  const uint8_t bricks[2] = {};
  const auto refusal = [&](const auto& change) {
    TileBatch batch = {{3, 4, 5}, {4, 4, 8}, tiles, {}, {{16, 32, 5}, memory}, memory};
    change(batch);
    return PrepareTiles(batch, {}, Executor::Cpu()).message();
  };
  EXPECT_THAT(refusal([](TileBatch&) {}), HasSubstr("an output is null"));
  EXPECT_THAT(refusal([](TileBatch& b) { b.padded.z = 4; }), HasSubstr("3x4x5 is padded to 4x4x4"));
  EXPECT_THAT(refusal([](TileBatch& b) { b.padded.z = 6; }), HasSubstr("multiples of 4"));
  EXPECT_THAT(refusal([](TileBatch& b) { b.padded.z = 1 << 27; }), HasSubstr("under 2^31"));
  EXPECT_THAT(refusal([](TileBatch& b) { b.tiles = {}; }), HasSubstr("there are 0 tiles"));
  EXPECT_THAT(refusal([&](TileBatch& b) { b.bricks = bricks; }), HasSubstr("mask has 2 bricks"));
  EXPECT_THAT(refusal([](TileBatch& b) { b.estimator.shape.filters = 257; }), HasSubstr("257"));
  EXPECT_THAT(refusal([&](TileBatch& b) { b.workspace = memory + 1; }), HasSubstr("not aligned"));
}

}  // namespace
}  // namespace stillvox::kernels
