#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "server/volume/intensity_scale.h"
#include "server/volume/non_finite.h"
#include "server/volume/tile_plan.h"
#include "server/volume/voxels.h"

namespace stillvox {
namespace {

using ::testing::ElementsAre;

constexpr TileRule kDefaultRule{.multiple = 4, .overlap = 8, .max_voxels = 4 << 20, .column = 32};

std::vector<Tile> Tiles(const TilePlan& plan) {
  std::vector<Tile> tiles(plan.slabs() * plan.tiles_per_slab());
  for (int64_t i = 0; i < std::ssize(tiles); ++i) {
    tiles[i] = plan.tile(i / plan.tiles_per_slab(), i % plan.tiles_per_slab());
  }
  return tiles;
}

int64_t PaddedVoxels(const Extent& extent, int64_t multiple) {
  const auto padded = [&](int64_t size) { return (size + multiple - 1) / multiple * multiple; };
  return padded(extent.x) * padded(extent.y) * padded(extent.z);
}

TEST(TilePlanTest, WastesLittleOnUsualScans) {
  for (const Extent& volume :
       {Extent{256, 256, 256}, Extent{181, 217, 181}, Extent{320, 320, 36}}) {
    int64_t computed = 0;
    for (const Tile& tile : Tiles(TilePlan(volume, kDefaultRule))) {
      computed += PaddedVoxels(tile.extent, kDefaultRule.multiple);
    }
    EXPECT_LE(computed, 1.15 * volume.voxels()) << volume.x;
  }
}

TEST(TilePlanTest, PrefersWholePlanesAndElseWholeColumns) {
  const TilePlan usual({256, 256, 256}, kDefaultRule);
  EXPECT_EQ(usual.slabs(), 5);
  EXPECT_EQ(usual.tiles_per_slab(), 1);
  const TilePlan wide({700, 700, 700}, kDefaultRule);
  EXPECT_EQ(wide.tile(0, 0).extent.x % 32, 0);
  EXPECT_EQ(wide.tile(0, 0).extent.y % 32, 0);
}

TEST(TilePlanTest, LeavesAVolumeThatFitsWhole) {
  EXPECT_EQ(Tiles(TilePlan({128, 128, 128}, kDefaultRule, {5, 6, 7})).size(), 1);
}

TEST(TilePlanTest, CutsTheLargestVolumes) {
  const TilePlan plan({65536, 65536, 256}, kDefaultRule);
  EXPECT_LE(plan.tile(0, 0).extent.voxels(), kDefaultRule.max_voxels);
  EXPECT_LE(plan.stored_voxels(), 1.25 * (int64_t{1} << 40));
}

// Each voxel holds its own index, and the slabs that have not been stored yet hold NaN.
void ExpectRoundTrip(const Extent& volume, const TileRule& rule, const Extent& shift) {
  const TilePlan plan(volume, rule, shift);
  std::vector<float> stored(plan.stored_voxels(), NAN);
  std::vector<float> row(volume.x), scratch(2 * volume.x), expected(volume.x);
  int64_t offset = 0;
  int64_t slice = 0;
  for (int64_t slab = 0; slab < plan.slabs(); ++slab) {
    for (int64_t index = 0; index < plan.tiles_per_slab(); ++index) {
      const auto [origin, extent, tile_offset] = plan.tile(slab, index);
      ASSERT_EQ(tile_offset, offset);
      ASSERT_LE(PaddedVoxels(extent, rule.multiple), rule.max_voxels);
      if (rule.is_fixed()) {
        ASSERT_EQ(extent,
                  (Extent{std::min(volume.x, rule.fixed.x), std::min(volume.y, rule.fixed.y),
                          std::min(volume.z, rule.fixed.z)}));
      }
      ASSERT_TRUE(origin.x >= 0 && origin.y >= 0 && origin.z >= 0);
      ASSERT_TRUE(origin.x + extent.x <= volume.x && origin.y + extent.y <= volume.y);
      ASSERT_LE(plan.SlabsWithin(origin.z + extent.z - 1), slab);
      ASSERT_GT(plan.SlabsWithin(std::min(volume.z, origin.z + extent.z)), slab);
      for (int64_t r = 0; r < extent.y * extent.z; ++r, offset += extent.x) {
        const int64_t volume_row = (origin.z + r / extent.y) * volume.y + origin.y + r % extent.y;
        std::iota(&stored[offset], &stored[offset] + extent.x, volume_row * volume.x + origin.x);
      }
    }
    for (; slice < plan.SlicesFinishedBy(slab + 1); ++slice) {
      for (int64_t y = 0; y < volume.y; ++y) {
        plan.BlendRow(stored.data(), y, slice, row, scratch);
        std::iota(expected.begin(), expected.end(), (slice * volume.y + y) * volume.x);
        ASSERT_EQ(row, expected);
      }
    }
  }
  EXPECT_EQ(slice, volume.z);
  EXPECT_EQ(offset, plan.stored_voxels());
}

TEST(TilePlanTest, AnyVolumeComesBackExactly) {
  std::mt19937 random(1);
  const auto below = [&](int64_t limit) -> int64_t { return random() % limit; };
  for (int trial = 0; trial < 400 && !HasFailure(); ++trial) {
    TileRule rule{1 + below(4), below(5), 1 + below(3000)};
    rule.column = 1 + below(8);
    while (!CheckTileRule(rule).ok()) rule.max_voxels += 50;
    const auto side = [&] { return 1 + below(trial % 3 == 0 ? 4 : 1) * below(40) + below(30); };
    const Extent volume{side(), side(), side()};
    const Extent shift = trial % 2 ? Extent{} : Extent{below(99), below(99), below(1LL << 32)};
    SCOPED_TRACE(trial);
    ExpectRoundTrip(volume, rule, shift);
  }
}

TEST(TilePlanTest, FixedTilesAreWholeAndAnyVolumeComesBackExactly) {
  std::mt19937 random(2);
  const auto below = [&](int64_t limit) -> int64_t { return random() % limit; };
  for (int trial = 0; trial < 400 && !HasFailure(); ++trial) {
    const int64_t overlap = below(5);
    const auto side = [&] { return std::max<int64_t>(2 * overlap, 1) + below(12); };
    const Extent shape{side(), side(), side()};
    const TileRule rule{1, overlap, shape.voxels(), shape};
    ASSERT_TRUE(CheckTileRule(rule).ok());
    const Extent volume{1 + below(40), 1 + below(30), 1 + below(30)};
    const Extent shift = trial % 2 ? Extent{} : Extent{below(99), below(99), below(1LL << 32)};
    SCOPED_TRACE(trial);
    ExpectRoundTrip(volume, rule, shift);
  }
}

TEST(TilePlanTest, FadesSmoothlyFromOneTileToTheNext) {
  const TilePlan plan({4000, 1, 1}, {1, 4, 2744});
  ASSERT_EQ(plan.tiles_per_slab(), 2);
  const Tile second = plan.tile(0, 1);
  std::vector<float> stored(plan.stored_voxels()), row(4000), scratch(8000);
  std::fill(stored.begin() + second.offset, stored.end(), 256.0F);
  plan.BlendRow(stored.data(), 0, 0, row, scratch);
  EXPECT_THAT(std::span(row).subspan(second.origin.x - 1, 6),
              ElementsAre(0, 11, 81, 175, 245, 256));
}

TEST(VoxelsTest, EveryHalfSurvivesTheRoundTrip) {
  // One more than a multiple of eight, so that both the vector loop and its remainder run.
  std::vector<uint16_t> halves(0x7c01), back(halves.size());
  std::iota(halves.begin(), halves.end(), 0);
  std::vector<float> values(halves.size());
  Decode(VoxelType::kFloat16, reinterpret_cast<const std::byte*>(halves.data()), 0, values);
  EXPECT_EQ(values[0x3c00], 1);
  EXPECT_EQ(values.back(), INFINITY);
  Encode(VoxelType::kFloat16, values, 0, reinterpret_cast<std::byte*>(back.data()));
  EXPECT_EQ(back, halves);
}

float ScaleOf(const std::vector<float>& values) {
  return MeasureIntensityScale(VoxelType::kFloat32, std::as_bytes(std::span(values)).data(),
                               {std::ssize(values), 1, 1}, 1);
}

TEST(IntensityScaleTest, IgnoresOutliersAndIsNeverZero) {
  std::vector<float> values(5000, -3);
  values[7] = 1e9;
  values[8] = INFINITY;
  EXPECT_EQ(ScaleOf(values), 3);
  values.assign(5000, 0);
  EXPECT_EQ(ScaleOf(values), 1);
  values[9] = 40;
  EXPECT_EQ(ScaleOf(values), 40);
  EXPECT_EQ(ScaleOf({NAN}), 1);
}

TEST(IntensityScaleTest, SamplesEveryColumnOfALargeVolume) {
  // The plain step would be 4, and would miss every bright voxel.
  const Extent extent{128, 128, 64};
  std::vector<uint16_t> values(extent.voxels(), 1);
  for (size_t i = 1; i < values.size(); i += extent.x) values[i] = 900;
  EXPECT_EQ(
      MeasureIntensityScale(VoxelType::kUint16, std::as_bytes(std::span(values)).data(), extent, 1),
      900);
}

TEST(NonFiniteTest, AHoleIsFilledFromItsRimAndZeroDeepInside) {
  std::vector<float> line = {2, NAN, 4, INFINITY, NAN, NAN, NAN, NAN, NAN, -INFINITY, 8};
  for (const Extent& extent : {Extent{11, 1, 1}, Extent{1, 11, 1}, Extent{1, 1, 11}}) {
    std::vector<float> values = line;
    FillNonFinite(extent, values);
    EXPECT_THAT(values, ElementsAre(2, 3, 4, 4, 4, 4, 0, 8, 8, 8, 8));
  }
}

}  // namespace
}  // namespace stillvox
