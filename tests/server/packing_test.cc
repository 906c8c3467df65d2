#include "proto/packing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace stillvox {
namespace {

// It may be full, and its runs may touch either end.
std::vector<uint8_t> RandomMask(std::mt19937& random) {
  std::vector<uint8_t> mask(1 + random() % 300);
  const uint32_t longest = 1 + random() % 200;
  bool inside = random() % 2 == 0;
  for (uint8_t& value : mask) {
    inside ^= random() % longest == 0;
    value = inside ? 1 + random() % 255 : 0;
  }
  mask[random() % mask.size()] = 128;
  return mask;
}

TEST(PackingTest, ChunksInAnyOrderRestoreTheMarkedVoxelsAndFillEachOtherOnce) {
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::vector<uint8_t> mask = RandomMask(random);
    const int64_t volume = std::ssize(mask);
    const std::vector<MaskRun> runs = FindMaskRuns(mask, mask.size());
    const Packing packing(runs, volume);
    ASSERT_TRUE(packing.Check().ok());

    const int64_t width = 2 << random() % 3;
    const int64_t voxels = volume * static_cast<int64_t>(1 + random() % 3);
    std::vector<std::byte> array(voxels * width);
    std::ranges::generate(array, [&] { return static_cast<std::byte>(1 + random() % 254); });
    std::vector<std::byte> packed;
    std::vector<std::byte> expected(array.size());
    for (int64_t i = 0; i < std::ssize(array); ++i) {
      if (i % width == 0) {
        ASSERT_EQ(packing.MarkedBefore(i / width) * width, std::ssize(packed));
      }
      if (mask[i / width % volume] != 0) packed.push_back(expected[i] = array[i]);
    }
    const int64_t marked = packing.MarkedBefore(voxels);
    ASSERT_EQ(marked * width, std::ssize(packed));

    const auto chunk = static_cast<int64_t>(1 + random() % 100);
    std::vector<int64_t> firsts;
    for (int64_t first = 0; first < marked; first += chunk) firsts.push_back(first);
    std::ranges::shuffle(firsts, random);
    std::vector<std::byte> restored(array.size(), std::byte{255});
    int64_t filled = 0;
    for (const int64_t first : firsts) {
      const int64_t count = std::min(chunk, marked - first);
      const std::span<std::byte> landing = packing.Landing(restored, width, first, count);
      packing.Pack(array, width, first, landing);
      ASSERT_TRUE(
          std::ranges::equal(landing, std::span(packed).subspan(first * width, count * width)));
      packing.Unpack(restored, width, first, count, [&](int64_t voxel, int64_t length) {
        EXPECT_EQ(voxel / volume, (voxel + length - 1) / volume);
        std::fill_n(&restored.at(voxel * width), length * width, std::byte{0});
        filled += length;
      });
    }
    ASSERT_TRUE(restored == expected);
    ASSERT_EQ(filled, voxels - marked);
  }
}

TEST(PackingTest, DamagedRunsAreRefusedOrStayWithinTheVolume) {
  int refused = 0;
  for (int seed = 0; seed < 4000; ++seed) {
    std::mt19937 random(seed);
    const std::vector<uint8_t> mask = RandomMask(random);
    std::vector<MaskRun> runs = FindMaskRuns(mask, mask.size());
    MaskRun& run = runs[random() % runs.size()];
    (seed % 2 == 0 ? run.start : run.total) += seed % 3 == 0 ? random() : random() % 9 - 4;
    const Packing packing(runs, std::ssize(mask));
    if (!packing.Check().ok()) {
      ++refused;
      continue;
    }
    int64_t next = 0;
    const auto follows = [&](int64_t voxel, int64_t length) {
      EXPECT_TRUE(voxel == next && length > 0) << seed;
      next += length;
    };
    packing.Walk(0, runs.back().total, follows, follows);
    ASSERT_EQ(next, std::ssize(mask)) << seed;
  }
  EXPECT_GT(refused, 1000);
  EXPECT_LT(refused, 3500);
}

TEST(PackingTest, AMaskThatIsEmptyOrHasTooManyRunsGivesNone) {
  EXPECT_TRUE(FindMaskRuns(std::vector<uint8_t>(77), 77).empty());
  const uint8_t mask[] = {1, 0, 2, 2, 0, 3};
  EXPECT_EQ(FindMaskRuns(mask, 3).size(), 3);
  EXPECT_TRUE(FindMaskRuns(mask, 2).empty());
}

}  // namespace
}  // namespace stillvox
