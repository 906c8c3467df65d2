// The promises of adaptive_unet's tile.h, and CUDA beside the twin.
// tests/models/test_adaptive_network.py holds the values to Python's.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <sstream>
#include <utility>
#include <vector>

#include "tests/kernels/adaptive_tile_harness.h"

namespace stillvox::kernels::adaptive {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;

// Several chunks of quads and of cells, and no side in whole cells.
constexpr TileExtent kExtent = {27, 22, 13};

// Every kind of sigma under every noise model. Each has a flat slab and stray zeros.
std::vector<TileInput> EveryKind(const TileExtent& extent, int parts) {
  const int voxels = Count(extent);
  std::vector<TileInput> inputs;
  for (int i = 0; i < 8; ++i) {
    TileInput input = {Normal(size_t{1} * parts * voxels, 60.0F * (i - 2), 30, i)};
    for (int part = 0; part < parts; ++part) {
      float* image = &input.image[size_t{1} * part * voxels];
      std::fill_n(image, voxels / 4, 7.0F * (i % 2));
      for (int v = 5; v < voxels; v += 17 + i) image[v] = 0;
    }
    if (i % 4 == 1) input.settings.sigma = 25;
    if (i % 4 == 2) input.sigma_map = Normal(voxels, 30, 3, i + 9);
    if (i % 4 == 3) input.g_factor = Normal(voxels, 2, 0.2F, i + 9);
    if (i % 3 == 1) {
      for (const float value : Normal(voxels, 1, 1, i + 20))
        input.mask.push_back(value > 0 ? 3 : 0);
    }
    if (i == 4) input.settings.coils = 8;
    if (i == 6) input.settings.coils = Tile::kGaussian;
    input.settings.raw = input.settings.white_noise = i == 5;
    input.settings.sigma_scale = i == 7 ? 1.5F : 1;
    inputs.push_back(std::move(input));
  }
  return inputs;
}

// Names each stage that is further off than `tolerance` times one more than its size.
::testing::AssertionResult Agree(const TileOutput& actual, const TileOutput& expected,
                                 float tolerance = 0) {
  const auto stages = actual.Stages();
  std::ostringstream report;
  for (size_t stage = 0; const auto& [name, values] : expected.Stages()) {
    const std::vector<float>& own = stages[stage++].second;
    size_t wrong = 0;
    size_t worst = 0;
    float largest = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      const float error = std::abs(own[i] - values[i]) / (1 + std::abs(values[i]));
      if (error <= tolerance) continue;
      ++wrong;
      if (error <= largest) continue;
      largest = error;
      worst = i;
    }
    if (wrong == 0) continue;
    report << "\n"
           << name << ": " << wrong << " of " << values.size() << " differ; [" << worst << "] is "
           << own[worst] << " instead of " << values[worst];
  }
  return ::testing::AssertionResult(report.view().empty()) << report.str();
}

class AdaptiveTileTest : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (executor_.cuda && !HasGpu()) GTEST_SKIP() << "no GPU";
  }

  TileOutput RunOne(const TileInput& input, const TileExtent& extent = kExtent) const {
    return RunTiles({input}, extent, executor_)[0];
  }

  const Executor executor_ = {.cuda = GetParam()};
};

INSTANTIATE_TEST_SUITE_P(, AdaptiveTileTest, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "cuda" : "cpu"; });

TEST(AdaptiveTile, CudaComputesWhatTheTwinDoes) {
  if (!HasGpu()) GTEST_SKIP() << "no GPU";
  // The last has more chunks than a block has threads.
  for (const TileExtent& extent : {kExtent, {1, 1, 1}, {3, 41, 1}, {32, 8, 12}, {96, 72, 40}}) {
    for (const int parts : {1, 2}) {
      std::vector<TileInput> inputs = EveryKind(extent, parts);
      if (extent.x == 96) inputs.resize(3 - parts);
      const std::vector<TileOutput> twin = RunTiles(inputs, extent, Executor::Cpu());
      const std::vector<TileOutput> cuda = RunTiles(inputs, extent, {.cuda = true});
      for (size_t i = 0; i < inputs.size(); ++i) {
        // A phase is ill-conditioned where its phasors nearly cancel, and a root near the floor.
        const bool loose = parts == 2 || inputs[i].settings.coils > 1;
        EXPECT_TRUE(Agree(cuda[i], twin[i], loose ? 1e-2F : 2e-3F))
            << "tile " << i << " of " << Show(extent) << " with " << parts << " parts";
      }
    }
  }
}

TEST_P(AdaptiveTileTest, BitsDoNotDependOnBatchMates) {
  for (const TileExtent& extent : {kExtent, {1, 1, 1}, {3, 41, 1}}) {
    for (const int parts : {1, 2}) {
      const std::vector<TileInput> inputs = EveryKind(extent, parts);
      const std::vector<TileOutput> together = RunTiles(inputs, extent, executor_);
      for (size_t i = 0; i < inputs.size(); ++i)
        EXPECT_TRUE(Agree(together[i], RunOne(inputs[i], extent))) << "tile " << i;
    }
  }
}

TEST_P(AdaptiveTileTest, WhatIsNotInsideChangesNothingAndStaysAsItIs) {
  const int voxels = Count(kExtent);
  for (const int parts : {1, 2}) {
    const TileInput masked = EveryKind(kExtent, parts)[7];
    TileInput wild = masked;
    TileInput holes = masked;
    TileInput zero_g = masked;
    holes.mask = zero_g.mask = {};
    for (int i = 0; i < voxels; ++i) {
      if (masked.mask[i] != 0) continue;
      wild.image[i] = wild.g_factor[i] = FLT_MAX;
      holes.image[(i % parts) * voxels + i] = i % 3 == 0 ? NAN : -INFINITY;
      zero_g.g_factor[i] = 0;
    }
    const TileOutput expected = RunOne(masked);
    for (const TileInput& input : {wild, holes, zero_g}) {
      TileOutput output = RunOne(input);
      for (int i = 0; i < parts * voxels; ++i) {
        if (masked.mask[i % voxels] != 0) continue;
        ASSERT_THAT(output.denoised[i], ::testing::NanSensitiveFloatEq(input.image[i]));
        ASSERT_EQ(output.sigma[i % voxels], 0);
        output.denoised[i] = masked.image[i];
      }
      EXPECT_TRUE(Agree(output, expected));
    }
  }
}

TEST_P(AdaptiveTileTest, TheAppliedSigmaAsAMapGivesTheSameBits) {
  for (const int parts : {1, 2}) {
    for (TileInput input : EveryKind(kExtent, parts)) {
      const TileOutput first = RunOne(input);
      input.sigma_map = first.sigma;
      input.g_factor = {};
      input.settings.sigma_scale = 1;
      EXPECT_TRUE(Agree(RunOne(input), first));
    }
  }
}

TEST_P(AdaptiveTileTest, ResultsScaleWithTheIntensities) {
  for (const int parts : {1, 2}) {
    for (const TileInput& input : EveryKind(kExtent, parts)) {
      const TileOutput expected = RunOne(input);
      for (const float scale : {0x1p-108F, 0x1p108F}) {
        TileInput scaled = input;
        for (float& value : scaled.image) value *= scale;
        for (float& value : scaled.sigma_map) value *= scale;
        scaled.settings.sigma *= scale;
        TileOutput output = RunOne(scaled);
        for (float& value : output.denoised) value /= scale;
        for (float& value : output.sigma) value /= scale;
        output.summary.mean_sigma /= scale;
        EXPECT_TRUE(Agree(output, expected, 1e-2F)) << "times " << scale;
      }
    }
  }
}

TEST_P(AdaptiveTileTest, TheLargestValuesLeaveEverythingFinite) {
  for (const int parts : {1, 2}) {
    for (const size_t step : {1, 3, 1001}) {
      std::vector<TileInput> inputs = EveryKind(kExtent, parts);
      for (TileInput& input : inputs) {
        for (size_t i = 0; i < input.image.size(); i += step)
          input.image[i] = i % 7 < 4 ? FLT_MAX : -FLT_MAX;
        for (size_t i = 1; i < input.sigma_map.size(); i += step) input.sigma_map[i] = FLT_MAX;
        for (size_t i = 1; i < input.g_factor.size(); i += step) input.g_factor[i] = FLT_MAX;
      }
      // Only a finite value agrees with itself.
      for (const TileOutput& output : RunTiles(inputs, kExtent, executor_))
        EXPECT_TRUE(Agree(output, output));
    }
  }
}

TEST_P(AdaptiveTileTest, AConstantImageComesBackUnchanged) {
  for (const TileExtent& extent : {kExtent, {1, 1, 1}}) {
    for (const float value : {0.0F, 0.1F, -3e30F}) {
      for (const size_t parts : {1, 2}) {
        for (const Tile& settings :
             {Tile{}, Tile{.sigma = 1}, Tile{.coils = 8}, Tile{.raw = true}}) {
          const TileOutput output = RunOne(
              {.image = std::vector(parts * Count(extent), value), .settings = settings}, extent);
          EXPECT_THAT(output.denoised, Each(value));
          EXPECT_EQ(output.summary.mean_sigma, 0);
        }
      }
    }
  }
}

TEST_P(AdaptiveTileTest, AComplexTileWithNoImaginaryPartIsTheRealOne) {
  for (TileInput input : EveryKind(kExtent, 1)) {
    TileOutput expected = RunOne(input);
    input.image.resize(2 * input.image.size());
    for (size_t i = 0; i < input.mask.size(); ++i)
      input.image[input.mask.size() + i] = input.mask[i] == 0 ? 5 : 0;
    expected.denoised.insert(expected.denoised.end(), input.image.begin() + Count(kExtent),
                             input.image.end());
    const TileOutput output = RunOne(input);
    EXPECT_TRUE(Agree(output, expected));
    EXPECT_THAT(output.complex_features, Each(0));
  }
}

TEST_P(AdaptiveTileTest, AFewNegativeVoxelsLeaveAMagnitudeOne) {
  TileInput input = {Normal(Count(kExtent), 0, 30, 0)};
  EXPECT_FALSE(RunOne(input).summary.is_magnitude);
  for (float& value : input.image) value = std::abs(value);
  input.image[1000] = input.image[2000] = -500;
  EXPECT_TRUE(RunOne(input).summary.is_magnitude);
}

TEST_P(AdaptiveTileTest, ANegatedMagnitudeGivesTheNegatedResult) {
  TileInput input = {Normal(Count(kExtent), 0, 30, 0)};
  for (float& value : input.image) value = std::abs(value);
  input.image[1000] = -500;
  TileOutput expected = RunOne(input);
  for (float& value : input.image) value = -value;
  for (float& value : expected.denoised) value = -value;
  EXPECT_TRUE(Agree(RunOne(input), expected));
}

TEST_P(AdaptiveTileTest, ARoughBackgroundIsLeftOutWhateverItsBatchMates) {
  constexpr int kWidth = 8;
  const TileInput plain = {Normal(Count(kExtent), 200, 10, 0)};
  for (const float deviation : {1e-12F, 1e16F}) {
    TileInput rough = plain;
    const std::vector<float> background = Normal(Count(kExtent), 0, deviation, 1);
    for (int i = 0; i < Count(kExtent); ++i) {
      if (i % kExtent.x < kWidth) rough.image[i] = background[i];
    }
    const std::vector<TileOutput> outputs = RunTiles({plain, rough}, kExtent, executor_);
    EXPECT_EQ(outputs[0].summary.live_voxels, Count(kExtent));
    EXPECT_EQ(outputs[1].summary.live_voxels, (kExtent.x - kWidth) * kExtent.y * kExtent.z);
    EXPECT_TRUE(outputs[1].summary.is_magnitude);
    EXPECT_TRUE(Agree(outputs[1], RunOne(rough)));
    rough.settings.raw = true;
    EXPECT_EQ(RunOne(rough).summary.live_voxels, Count(kExtent));
  }
}

TEST_P(AdaptiveTileTest, TheMeanSigmaIsOverLiveVoxels) {
  const int blank = 4 * kExtent.x * kExtent.y;
  TileInput input = {Normal(Count(kExtent), 100, 10, 0), {}, Normal(Count(kExtent), 10, 1, 1)};
  std::fill_n(input.image.begin(), blank, 50.0F);
  std::fill_n(input.sigma_map.begin(), blank, 1000.0F);
  const TileSummary summary = RunOne(input).summary;
  EXPECT_EQ(summary.live_voxels, Count(kExtent) - blank);
  EXPECT_NEAR(summary.mean_sigma,
              std::accumulate(input.sigma_map.begin() + blank, input.sigma_map.end(), 0.0) /
                  summary.live_voxels,
              1e-4);
}

TEST(AdaptiveTile, BadShapesAreRefused) {
  alignas(16) float array[4];
  const Tile tile = {.image = array};
  const auto error = [&](const Batch& batch) {
    return MeasureCells(batch, {array, array}, Executor::Cpu()).message();
  };
  EXPECT_THAT(error({{5, 4, 4}, {6, 4, 4}, {2, 1, 1}}), HasSubstr("5x4x4 is padded to 6x4x4"));
  EXPECT_THAT(error({{5, 4, 4}, {8, 4, 4}, {1, 1, 1}}), HasSubstr("1x1x1 cells"));
  EXPECT_THAT(error({{5, 4, 4}, {8, 4, 4}, {2, 1, 1}}), HasSubstr("0 tiles"));
  EXPECT_THAT(error({{5, 4, 4}, {8, 4, 4}, {2, 1, 1}, false, {&tile, 1}}), HasSubstr("workspace"));
}

}  // namespace
}  // namespace stillvox::kernels::adaptive
