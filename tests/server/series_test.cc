// How joint jobs are cut, and their way through the core, with a model whose answer is known.
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>
#include <random>

#include "server/schedule/series_plan.h"
#include "tests/support/call_harness.h"
#include "tests/support/eventually.h"

namespace stillvox::testing {
namespace {

using Floats = std::vector<float>;

constexpr TileRule kRule{.multiple = 4, .overlap = 8, .max_voxels = 4 << 20, .column = 32};
const Signature kJoins{.supports_joint_frames = true};

TEST(SeriesPlanTest, TilesAreBoundedAndWaitOnlyForTheirOwnFrames) {
  std::mt19937 random(1);
  const auto up_to = [&](double most) {
    return static_cast<uint64_t>(std::pow(most, std::uniform_real_distribution()(random)));
  };
  for (int trial = 0; trial < 2000; ++trial) {
    TileRule rule = kRule;
    rule.max_voxels >>= random() % 8;
    const JobSpec spec{.x = up_to(1500),
                       .y = up_to(1500),
                       .z = up_to(600),
                       .channels = 1 + random() % 2,
                       .frames = 1 + up_to(2500),
                       .tile_offset = {static_cast<int64_t>(random() % 3), 0, 0},
                       .frame_mode = FrameMode::kJoint};
    const absl::StatusOr<JobPlan> plan = PlanJob(spec, rule, kJoins);
    if (absl::IsResourceExhausted(plan.status())) continue;
    ASSERT_TRUE(plan.ok()) << plan.status();
    const int64_t frames = plan->stack_frames();
    ASSERT_LE(frames, kMaxRunFrames);
    ASSERT_LT(plan->stacks() * frames - plan->volumes, plan->stacks());

    const auto index = static_cast<int64_t>(random() % plan->tiles());
    const JobTile tile = plan->tile(index);
    const Extent& size = tile.box.extent;
    ASSERT_LE(size.voxels() * frames, kMaxSeriesTileVoxels) << trial;
    ASSERT_LE(std::max({size.x, size.y, size.z}), kMaxSeriesTileSide) << trial;
    for (const Seam& seam : plan->grid.seams(tile.slab, tile.index)) {
      ASSERT_LE(seam.values() * frames, kMaxSeriesTileVoxels) << trial;
    }
    const int64_t needed = plan->VolumeIndex(tile.stack, frames - 1, 0, 1) * plan->extent.z +
                           tile.box.origin.z + size.z;
    ASSERT_GT(plan->TilesWithin(needed), index) << trial;
    ASSERT_LE(plan->TilesWithin(needed - 1), index) << trial;
    ASSERT_LE(plan->SlicesFinishedBy(index, plan->outputs[0]),
              tile.stack * frames * plan->extent.z + tile.box.origin.z + rule.overlap)
        << trial;
  }
}

TEST(SeriesPlanTest, UsualSeriesOverlapLittle) {
  for (const JobSpec& shape : {JobSpec{.x = 112, .y = 112, .z = 72, .frames = 102},
                               JobSpec{.x = 145, .y = 174, .z = 145, .frames = 288},
                               JobSpec{.x = 64, .y = 64, .z = 36, .frames = 2000},
                               JobSpec{.x = 256, .y = 256, .z = 176, .frames = 6}}) {
    JobSpec spec = shape;
    spec.frame_mode = FrameMode::kJoint;
    const JobPlan plan = *PlanJob(spec, kRule, kJoins);
    EXPECT_LT(plan.grid.tile_voxels(), 1.6 * plan.extent.voxels()) << spec.frames;
  }
}

TEST(SeriesPlanTest, OnlyAModelThatCanIsAskedToJoinFrames) {
  const auto plan = [](FrameMode mode, uint64_t frames, const Signature& signature) {
    return PlanJob({.x = 9, .y = 9, .z = 9, .frames = frames, .frame_mode = mode}, kRule,
                   signature);
  };
  const std::vector joint = {Control::kJointFrames};
  EXPECT_EQ(ControlsOf(plan(FrameMode::kJointIfSupported, 5, kJoins)->spec), joint);
  EXPECT_EQ(ControlsOf(plan(FrameMode::kJoint, 1, kJoins)->spec), joint);
  EXPECT_TRUE(ControlsOf(plan(FrameMode::kJointIfSupported, 1, kJoins)->spec).empty());
  EXPECT_EQ(plan(FrameMode::kSeparate, 5, kJoins)->stack_frames(), 1);
  EXPECT_EQ(plan(FrameMode::kJointIfSupported, 5, {})->stack_frames(), 1);
  EXPECT_THAT(plan(FrameMode::kJoint, 5, {}).status().ToString(),
              ::testing::HasSubstr("frame_mode is joint, which this model does not support"));
}

// Adds the first frame of its run to each frame, and leaves a lone volume as it is.
void AddFirstFrame(TileTask& task) {
  if (task.frames == 1) return;
  const auto voxels = static_cast<size_t>(task.extent.voxels());
  for (size_t i = task.image.size(); i-- > 0;) task.image[i] += task.image[i % voxels];
}

class SeriesTest : public ::testing::Test {
 protected:
  void SetUp() override {
    core_.runtime.AddKind("joins", {kJoins, AddFirstFrame});
    WriteFakeModel(core_.folder.path() / "model", {.tiling = {4, 4, 32768}, .kind = "joins"});
    ASSERT_THAT(core_.RefreshModels(false).errors, ::testing::IsEmpty());
  }

  std::unique_ptr<Submission> Submit(const JobSpec& spec, const Floats& image, Floats& result) {
    return core_.Submit(
        {spec, {std::as_bytes(std::span(image))}, {std::as_writable_bytes(std::span(result))}});
  }

  TestCore core_{{.engine = {.workers_per_device = 1}}};
};

TEST_F(SeriesTest, EachFrameGetsTheResultOfOneRun) {
  // Three runs of 87, of which the last starts at 172. Each has two tiles.
  constexpr size_t kVoxels = size_t{520} * 3;
  Floats image(kVoxels * 259), result(image.size()), expected(image.size());
  std::iota(image.begin(), image.end(), 0.0F);
  const JobSpec spec{
      .x = 520, .y = 3, .z = 1, .channels = 7, .frames = 37, .frame_mode = FrameMode::kJoint};
  ASSERT_TRUE(Submit(spec, image, result)->Wait().ok());
  for (size_t i = 0; i < image.size(); ++i) {
    const size_t first = std::min<size_t>(i / kVoxels / 87 * 87, 172);
    expected[i] = image[i] + image[first * kVoxels + i % kVoxels];
  }
  EXPECT_TRUE(result == expected);
}

TEST_F(SeriesTest, ALongSeriesIsOvertakenAndCancelledBetweenTiles) {
  const Floats image(size_t{16} * 16 * 8 * 2000), voxel = { 1 };
  Floats result(image.size()), urgent_result(1);
  std::atomic<int> batches = 0;
  core_.runtime.SetHook([&](std::span<TileTask>) {
    ++batches;
    return absl::OkStatus();
  });
  core_.runtime.Hold();
  const auto series = Submit(
      {.x = 16, .y = 16, .z = 8, .frames = 2000, .frame_mode = FrameMode::kJoint}, image, result);
  core_.runtime.AwaitHeld();
  ASSERT_TRUE(Eventually([&] { return core_.engine().stats().queued_tiles == 15; }));
  const auto urgent =
      Submit({.x = 1, .y = 1, .z = 1, .priority = Priority::kUrgent}, voxel, urgent_result);
  ASSERT_TRUE(Eventually([&] { return core_.engine().stats().queued_tiles == 16; }));
  core_.runtime.LetThrough(2);
  EXPECT_TRUE(urgent->Wait().ok());

  core_.runtime.AwaitHeld();
  series->Cancel();
  EXPECT_TRUE(absl::IsCancelled(series->Wait().status()));
  core_.runtime.Release();
  EXPECT_TRUE(Eventually([&] { return core_.idle(); }));
  EXPECT_EQ(batches, 3);
}

}  // namespace
}  // namespace stillvox::testing
