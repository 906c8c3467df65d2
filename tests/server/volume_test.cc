#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>
#include <vector>

#include "server/volume/bricks.h"
#include "server/volume/foreground.h"
#include "server/volume/intensity_scale.h"
#include "server/volume/tile_plan.h"
#include "server/volume/voxels.h"

namespace stillvox {
namespace {

using ::testing::ElementsAre;

constexpr TileRule kDefaultRule{.multiple = 4, .overlap = 8, .max_voxels = 4 << 20, .column = 32};

std::vector<Box> Tiles(const TilePlan& plan) {
  std::vector<Box> tiles(plan.slabs() * plan.tiles_per_slab());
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
    for (const Box& tile : Tiles(TilePlan(volume, kDefaultRule))) {
      computed += PaddedVoxels(tile.extent, kDefaultRule.multiple);
    }
    EXPECT_LE(computed, 1.125 * volume.voxels()) << volume.x;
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
  EXPECT_LE(plan.tile_voxels(), 1.25 * (int64_t{1} << 40));
}

template <typename Visit>
void ForEachVoxel(const Box& box, const Visit& visit) {
  const auto [origin, size] = box;
  for (int64_t i = 0; i < box.voxels(); ++i) {
    visit(Extent{origin.x + i % size.x, origin.y + i / size.x % size.y,
                 origin.z + i / (size.x * size.y)});
  }
}

// Takes the tiles in order, as the engine does: each stores its share of its seams, and finishes
// its core and the seams that it completes.
void ExpectEachVoxelOnce(const Extent& volume, const TileRule& rule, const Extent& shift) {
  const TilePlan plan(volume, rule, shift);
  const Box whole{{}, volume};
  std::vector<int> finished(volume.voxels());
  std::vector<int64_t> stored(plan.seam_values(), -1);
  int64_t faults = 0;
  const auto finish = [&](const Extent& at) { ++finished[whole.IndexOf(at)]; };
  for (int64_t slab = 0; slab < plan.slabs(); ++slab) {
    for (int64_t index = 0; index < plan.tiles_per_slab(); ++index) {
      const Box tile = plan.tile(slab, index);
      const auto [origin, extent] = tile;
      ASSERT_LE(PaddedVoxels(extent, rule.multiple), rule.max_voxels);
      ASSERT_TRUE(!rule.is_fixed() || extent == Intersection(whole, {{}, rule.fixed}).extent);
      ASSERT_EQ(Intersection(tile, whole), tile);
      ASSERT_LE(plan.SlabsWithin(origin.z + extent.z - 1), slab);
      ASSERT_GT(plan.SlabsWithin(origin.z + extent.z), slab);
      ASSERT_EQ(Intersection(tile, plan.core(slab, index)), plan.core(slab, index));
      ForEachVoxel(plan.core(slab, index), finish);
      for (const Seam& seam : plan.seams(slab, index)) {
        ASSERT_EQ(Intersection(tile, seam.box), seam.box);
        ASSERT_LE(seam.values(), rule.max_voxels);
        ForEachVoxel(seam.box, [&](const Extent& at) {
          const auto value = [&](int64_t place) -> int64_t& {
            return stored.at(seam.offset + place * seam.box.voxels() + seam.box.IndexOf(at));
          };
          faults += std::exchange(value(seam.place), whole.IndexOf(at)) != -1;
          if (!seam.is_last()) return;
          for (int64_t i = 0; i < seam.place; ++i) faults += value(i) != whole.IndexOf(at);
          finish(at);
        });
      }
    }
    const int64_t done = plan.SlicesFinishedBy(slab + 1) * volume.x * volume.y;
    ASSERT_EQ(std::count(finished.begin(), finished.begin() + done, 1), done);
  }
  EXPECT_EQ(faults, 0);
  EXPECT_EQ(plan.SlicesFinishedBy(plan.slabs()), volume.z);
  EXPECT_EQ(std::ranges::count(stored, -1), 0);
}

TEST(TilePlanTest, CoresAndSeamsHoldEachVoxelOnce) {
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
    ExpectEachVoxelOnce(volume, rule, shift);
  }
}

TEST(TilePlanTest, FixedTilesAreWholeAndCoverAnyVolume) {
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
    ExpectEachVoxelOnce(volume, rule, shift);
  }
}

TEST(BricksTest, AreLiveNearTheMaskAndCropTheTile) {
  const Extent volume{50, 40, 30};
  const Box tile{{3, 0, 5}, {45, 40, 20}};
  std::vector<uint8_t> mask(volume.voxels());
  const auto mark = [&](const Extent& at) {
    mask[Box{{}, volume}.IndexOf(at)] = 128;
    return FindLiveBricks(mask.data(), volume, tile);
  };
  EXPECT_EQ(mark({2, 4, 9}).box.voxels(), 0);
  // Three voxels from the next brick along each axis, and then two along x.
  EXPECT_EQ(mark({13, 13, 10}).box, (Box{{11, 8, 5}, {8, 8, 8}}));
  const LiveBricks two = mark({12, 13, 10});
  EXPECT_EQ(two.box, (Box{{3, 8, 5}, {16, 8, 8}}));
  EXPECT_TRUE(two.flags.empty());
  const LiveBricks apart = mark({47, 20, 9});
  EXPECT_EQ(apart.box, (Box{{3, 8, 5}, {45, 16, 8}}));
  EXPECT_THAT(apart.flags, ElementsAre(1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1));
}

// test_masks.py tests the rule. This gives it arrays of their exact size, for ASan.
TEST(ForegroundTest, AnyBitsInAnyShapeGiveOneMaskHoweverTheyArrive) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 300; ++trial) {
    const auto side = [&]() -> int64_t { return 1 + random() % (random() % 2 ? 5 : 30); };
    const Extent extent{side(), side(), side()};
    const auto type = static_cast<VoxelType>(trial % 5);
    std::vector<std::byte> image(2 * extent.voxels() * VoxelBytes(type));
    for (size_t i = image.size() * 2 / 3; i < image.size(); ++i) image[i] = std::byte(random());
    const auto find = [&](int64_t step, uint8_t stale) {
      std::vector<std::byte> scratch(ForegroundFinder::ScratchBytes(extent), std::byte{stale});
      std::vector<uint8_t> mask(extent.voxels(), stale);
      ForegroundFinder finder(type, image.data(), extent, scratch);
      for (int64_t slices = 0; slices <= 2 * extent.z; slices += step) finder.Advance(slices);
      finder.Finish(mask);
      return mask;
    };
    ASSERT_EQ(find(1, 0), find(2 * extent.z, 0xff)) << trial;
  }
}

template <typename T>
std::pair<bool, int64_t> SurveyOf(VoxelType type, std::vector<T> last) {
  last.insert(last.begin(), 10'000, 1);
  const auto bytes = std::as_bytes(std::span(last));
  const Survey survey = SurveyVoxels(type, bytes.data(), bytes.size() / VoxelBytes(type));
  return {survey.negative, survey.non_finite};
}

TEST(SurveyTest, FindsNegativeAndNonFiniteVoxelsOfEachType) {
  using ::testing::Pair;
  using enum VoxelType;
  EXPECT_THAT(SurveyOf<float>(kFloat32, {-0.0F, -INFINITY, -NAN, NAN, 3.4e38F}), Pair(false, 3));
  EXPECT_THAT(SurveyOf<float>(kFloat32, {-1e-45F}), Pair(true, 0));
  EXPECT_THAT(SurveyOf<float>(kComplex64, {NAN, NAN, -1, INFINITY, -1, 1}), Pair(false, 2));
  EXPECT_THAT(SurveyOf<uint16_t>(kFloat16, {0x8000, 0xfc00, 0x7c00, 0x7bff}), Pair(false, 2));
  EXPECT_THAT(SurveyOf<uint16_t>(kFloat16, {0xfbff}), Pair(true, 0));
  EXPECT_THAT(SurveyOf<int16_t>(kInt16, {32767}), Pair(false, 0));
  EXPECT_THAT(SurveyOf<int16_t>(kInt16, {-32768}), Pair(true, 0));
  EXPECT_THAT(SurveyOf<uint16_t>(kUint16, {65535}), Pair(false, 0));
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

}  // namespace
}  // namespace stillvox
