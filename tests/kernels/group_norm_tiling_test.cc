// The CUDA group norm's index arithmetic, run on the CPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "kernels/group_norm/tile_scheduler.h"
#include "kernels/group_norm/tiling.h"

namespace stillvox::kernels::group_norm {
namespace {

void ExpectEachElementOnce(const GroupNormProblem& problem, const Tiling& tiling,
                           int threads = kThreads) {
  const bool last = problem.channels_last;
  std::vector<int> visits(problem.items * problem.channels * problem.voxels);
  int64_t misplaced = 0;
  for (int64_t block = 0; block < problem.items * tiling.blocks_per_item(); ++block) {
    for (int thread = 0; thread < threads; ++thread) {
      const ThreadSlice slice(problem, tiling, last, block, thread);
      for (int step = 0; step < slice.steps; ++step) {
        const int64_t element = slice.element + step * slice.element_step;
        const int64_t voxel = slice.voxel + step * slice.voxel_step - slice.item * problem.voxels;
        const int64_t within = last ? voxel * problem.channels + slice.channel
                                    : slice.channel * problem.voxels + voxel;
        misplaced += element != slice.item * problem.channels * problem.voxels + within;
        misplaced += element % tiling.width != 0;
        for (int i = 0; i < tiling.width; ++i) ++visits.at(element + i);
      }
    }
  }
  EXPECT_EQ(misplaced, 0);
  EXPECT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
}

TEST(GroupNormTiling, VisitsEachElementOnce) {
  std::mt19937 random(1);
  const auto pick = [&](std::vector<int64_t> values) { return values[random() % values.size()]; };
  int small = 0;
  for (int trial = 0; trial < 100; ++trial) {
    const GroupNormProblem problem = {
        .type = random() % 2 == 0 ? DataType::kFloat16 : DataType::kFloat32,
        .channels_last = random() % 2 == 0,
        .items = pick({1, 2}),
        .channels = pick({3, 9, 23, 48, 136}),
        .voxels = pick({1, 7, 64, 1001, 2400}),
        .groups = 3};
    SCOPED_TRACE(trial);
    ExpectEachElementOnce(problem, ReduceTiling(problem));
    ExpectEachElementOnce(problem, ApplyTiling(problem));
    if (const auto tiling = GroupTiling(problem)) {
      ++small;
      EXPECT_EQ(tiling->blocks_per_item(), problem.groups);
      ExpectEachElementOnce(problem, *tiling, kGroupThreads);
    }
  }
  EXPECT_GT(small, 10);
}

TEST(GroupNormTiling, ReachesTheEndOfMoreThan2To32Elements) {
  for (const bool last : {false, true}) {
    const GroupNormProblem problem = {.type = DataType::kFloat16,
                                      .channels_last = last,
                                      .items = 3,
                                      .channels = 128,
                                      .voxels = 1 << 24};
    const Tiling tiling = ApplyTiling(problem);
    const ThreadSlice slice(problem, tiling, last, 3 * tiling.blocks_per_item() - 1, kThreads - 1);
    EXPECT_EQ(slice.element + (slice.steps - 1) * slice.element_step + tiling.width,
              int64_t{3} << 31);
  }
}

constexpr DeviceLimits kLargeDevice = {
    .sms = 132, .shared_bytes = 227 << 10, .l2_bytes = 40 << 20, .cooperative = true};
constexpr DeviceLimits kSmallDevice = {
    .sms = 7, .shared_bytes = 99 << 10, .l2_bytes = 40 << 20, .cooperative = true};

void ExpectEachVectorOnce(const GroupNormProblem& problem, const Tiling& tiling) {
  const bool last = problem.channels_last;
  const TileScheduler scheduler(problem, tiling);
  std::vector<int> visits(problem.items * problem.channels * problem.voxels / 8);
  int64_t misplaced = 0;
  for (int index = 0; index < scheduler.count; ++index) {
    const WorkTile work = scheduler.At(index);
    for (int thread = 0; thread < tiling.rows * tiling.columns; ++thread) {
      const auto slice = scheduler.VectorsOf(work, last, thread);
      const int channel =
          work.tile * tiling.tile_channels + scheduler.Column(last, thread) * (last ? 8 : 1);
      for (int step = 0; step < slice.steps; ++step) {
        const int64_t element = (slice.vector + step * scheduler.step_vectors) * 8;
        misplaced += element / (problem.channels * problem.voxels) != work.item;
        misplaced += (last ? element : element / problem.voxels) % problem.channels != channel;
        ++visits.at(element / 8);
      }
    }
  }
  EXPECT_EQ(misplaced, 0);
  EXPECT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
}

TEST(GroupNormTileScheduler, VisitsEachVectorOnce) {
  std::mt19937 random(1);
  const auto pick = [&](std::vector<int64_t> values) { return values[random() % values.size()]; };
  int small = 0;
  int persistent = 0;
  for (int trial = 0; trial < 200; ++trial) {
    const GroupNormProblem problem = {.type = DataType::kFloat16,
                                      .channels_last = random() % 2 == 0,
                                      .items = pick({1, 3}),
                                      .channels = pick({8, 16, 24, 64, 128, 200}),
                                      .voxels = pick({8, 72, 1000, 2056, 40000}),
                                      .groups = pick({1, 2, 8})};
    const DeviceLimits& device = random() % 2 == 0 ? kLargeDevice : kSmallDevice;
    SCOPED_TRACE(trial);
    if (const auto tiling = PackedGroupTiling(problem, device)) {
      ++small;
      EXPECT_EQ(tiling->blocks_per_item(), problem.groups);
      ExpectEachVectorOnce(problem, *tiling);
    }
    if (const auto tiling = PersistentTiling(problem, device)) {
      ++persistent;
      for (const int inputs : {1, 2}) {
        EXPECT_GE(PipelinePlan(problem, *tiling, device, inputs).stages * inputs, kLoadsInFlight);
      }
      ExpectEachVectorOnce(problem, *tiling);
    }
  }
  EXPECT_GT(small, 20);
  EXPECT_GT(persistent, 20);
}

TEST(GroupNormTileScheduler, ReachesTheEndOfMoreThan2To32Vectors) {
  for (const bool last : {false, true}) {
    const GroupNormProblem problem = {.type = DataType::kFloat16,
                                      .channels_last = last,
                                      .items = 24,
                                      .channels = 128,
                                      .voxels = 1 << 24};
    const TileScheduler scheduler(
        problem, PersistentTiling(problem, kLargeDevice).value_or(ApplyTiling(problem)));
    int64_t end = 0;
    for (int index = 0; index < scheduler.count; ++index) {
      const auto slice = scheduler.VectorsOf(scheduler.At(index), last, kGroupThreads - 1);
      end = std::max(end, slice.vector + (slice.steps - 1) * scheduler.step_vectors + 1);
    }
    EXPECT_EQ(end, int64_t{3} << 31);
  }
}

TEST(GroupNormTileScheduler, FastDivisorIsExact) {
  constexpr uint32_t kLargest = (1U << 31) - 1;
  for (const uint32_t divisor : {1U, 2U, 3U, 7U, 132U, 65537U, (1U << 30) + 1, kLargest}) {
    const uint32_t multiple = kLargest / divisor * divisor;
    for (const uint32_t value : {0U, divisor - 1, divisor, multiple - 1, multiple, kLargest}) {
      EXPECT_EQ(FastDivisor(divisor).Quotient(value), value / divisor) << value << " / " << divisor;
    }
  }
}

}  // namespace
}  // namespace stillvox::kernels::group_norm
