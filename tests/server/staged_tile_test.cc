// A tile's way to a device and back: its memory, and faults between a batch and its seams.
#include "server/engine/staged_tile.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <latch>
#include <numeric>

#include "tests/support/call_harness.h"
#include "tests/support/eventually.h"
#include "tests/support/late_queue.h"

namespace stillvox::testing {
namespace {

using kernels::volume::Outcome;
using ::testing::HasSubstr;

// Staging memory that is too small ends the process.
TEST(StagedTileTest, TheMostDemandingTilesAndSeamsFitTheirStagingMemory) {
  const JobSpec spec{.x = 40,
                     .y = 40,
                     .z = 40,
                     .channels = 2,
                     .voxel_type = VoxelType::kComplex64,
                     .mask_mode = MaskMode::kProvided,
                     .outputs = {{"denoised"}, {"sigma"}}};
  FakeClock clock;
  JobMemory memory(64 << 20, clock.clock());
  const auto queue = kernels::volume::NewCpuQueue();
  for (const int64_t channels : {1, 2}) {
    const JobPlan plan = *PlanJob(spec, {1, 8, 4096, {16, 16, 16}}, {.input_channels = channels});
    auto lease = memory.Request(plan.bytes, false, nullptr);
    ASSERT_TRUE(lease->Map().ok());
    const JobData data(plan, std::move(lease));
    std::ranges::fill(data.array<uint8_t>(plan.mask), 1);
    std::vector<std::byte> staging(StagingBytes({plan.SizeOf(plan.tile(0)), 1}));
    for (int64_t index = 0; index < plan.tiles(); ++index) {
      std::span<std::byte> rest = staging;
      const StagedTile tile(data, index, Pass::kMain, NoiseModel::kGaussian, *queue, rest);
      EXPECT_LT(rest.size(), staging.size() / 4);
      tile.Store(tile.tasks());
      BlendSeamsBelow(data, index, *queue, staging);
    }
  }
}

class CountingQueue : public LateQueue {
 public:
  CountingQueue() : LateQueue([](Outcome&) {}) {}

  void Copy(void* to, const Box& to_box, const void* from, const Box& from_box,
            int64_t voxel_bytes) override {
    ++copies;
    LateQueue::Copy(to, to_box, from, from_box, voxel_bytes);
  }

  int64_t copies = 0;
};

// The model negates each value, and reports the real parts as its sigma.
TEST(StagedTileTest, ASeriesOfWholeRowsMovesAllOfItsFramesInEachCopy) {
  const JobSpec spec{.x = 30,
                     .y = 70,
                     .z = 40,
                     .frames = 33,
                     .voxel_type = VoxelType::kComplex64,
                     .outputs = {{"denoised"}, {"sigma"}},
                     .frame_mode = FrameMode::kJoint};
  const JobPlan plan =
      *PlanJob(spec, {4, 4, 32768}, {.takes_complex = true, .supports_joint_frames = true});
  ASSERT_GT(plan.grid.slabs(), 1);
  ASSERT_GT(plan.grid.tiles_per_slab(), 1);
  FakeClock clock;
  JobMemory memory(256 << 20, clock.clock());
  auto lease = memory.Request(plan.bytes, false, nullptr);
  ASSERT_TRUE(lease->Map().ok());
  const JobData data(plan, std::move(lease));
  const std::span<float> image = data.array<float>(plan.input(Input::kImage));
  std::iota(image.begin(), image.end(), 1.0F);

  CountingQueue queue;
  std::vector<std::byte> staging(StagingBytes({2 * plan.stack_frames() * 32768, 1}));
  for (int64_t index = 0; index < plan.tiles(); ++index) {
    queue.copies = 0;
    std::span<std::byte> rest = staging;
    const StagedTile tile(data, index, Pass::kMain, NoiseModel::kGaussian, queue, rest);
    queue.CatchUp();
    const TileTask& task = tile.tasks()[0];
    std::ranges::copy(task.image.first(task.applied_sigma.size()), task.applied_sigma.begin());
    for (float& value : task.image) value = -value;
    tile.Store(tile.tasks());
    BlendSeamsBelow(data, index, queue, staging);
    ASSERT_TRUE(WaitFor(queue).ok());
    // The tile and two outputs, four arrays to each of eight seams, and four for each of three.
    EXPECT_LE(queue.copies, 3 + 4 * 8 + 4 * 3);
  }
  EXPECT_TRUE(std::ranges::equal(data.array<float>(plan.outputs[0].region), image, {}, {},
                                 std::negate<float>()));
  const std::span<const float> sigma = data.array<float>(plan.outputs[1].region);
  for (size_t i = 0; i < sigma.size(); ++i) ASSERT_EQ(sigma[i], image[2 * i]) << i;
}

// One worker and two tiles. It waits for the first, for that tile's seams (it has none), for the
// second, and for the seam between them.
class SeamFaultTest : public ::testing::Test {
 protected:
  SeamFaultTest() { std::iota(image_.begin(), image_.end(), 1); }

  void AtTheSeam(const std::function<void(Outcome&)>& fault) {
    core_.runtime.SetWaitHook([this, fault](Outcome& outcome) {
      if (++waits_ == 4) fault(outcome);
    });
  }

  void HoldTheSeam() {
    AtTheSeam([this](Outcome&) {
      reached_.count_down();
      released_.wait();
    });
  }

  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(image_)); }

  std::atomic<int> waits_ = 0;
  std::latch reached_{1}, released_{1};
  TestCore core_{{.model = {.tiling = {2, 2, 1024}, .rician_shift = 1},
                  .engine = {.batch = {0, 1}, .watchdog_timeout = Seconds(1)}}};
  JobSpec spec_{.x = 8, .y = 8, .z = 30, .noise_model = NoiseModel::kGaussian};
  std::vector<float> image_ = std::vector<float>(64 * 30);
  FakeClient client_{core_};
};

TEST_F(SeamFaultTest, AFailedCopyFailsOnlyItsJob) {
  AtTheSeam([](Outcome& outcome) { outcome.error = "a fake error"; });
  client_.SendJob(spec_, bytes());
  EXPECT_THAT(client_.AwaitEnd().ending->status.ToString(), HasSubstr("INTERNAL: moving voxels"));
  FakeClient next(core_);
  next.SendJob(spec_, bytes());
  EXPECT_EQ(next.AwaitEnd().output(), image_);
}

TEST_F(SeamFaultTest, ALostDeviceStopsTheEngine) {
  AtTheSeam([](Outcome& outcome) { outcome = {"a fake error", true}; });
  client_.SendJob(spec_, bytes());
  EXPECT_TRUE(absl::IsUnavailable(client_.AwaitEnd().ending->status));
  EXPECT_FALSE(core_.Tick().ok());
}

TEST_F(SeamFaultTest, TheWatchdogSeesAHangAndTheJobKeepsItsMemoryUntilTheDeviceLetsGo) {
  HoldTheSeam();
  client_.SendJob(spec_, bytes());
  reached_.wait();
  core_.clock.Advance(Seconds(2));
  EXPECT_THAT(core_.Tick().message(), HasSubstr("--watchdog-timeout"));
  EXPECT_LE(client_.AwaitEnd().tiles_done, 1);
  EXPECT_GT(core_.memory().stats().reserved, 0);
  released_.count_down();
  EXPECT_TRUE(Eventually([&] { return core_.idle(); }));
}

TEST_F(SeamFaultTest, ANegativeVoxelThatArrivesMeanwhileRedoesTheSeam) {
  spec_.noise_model = NoiseModel::kUnspecified;
  spec_.frames = 2;
  image_.resize(2 * image_.size(), -1);
  HoldTheSeam();
  client_.SendHeader(spec_);
  client_.SendChunk(bytes().first(bytes().size() / 2));
  reached_.wait();
  client_.SendChunk(bytes().last(bytes().size() / 2));
  client_.CloseInput();
  released_.count_down();
  EXPECT_EQ(client_.AwaitEnd().output(), image_);
}

}  // namespace
}  // namespace stillvox::testing
