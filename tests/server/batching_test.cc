// When the workers of a GPU start a batch.
#include <gmock/gmock.h>

#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "tests/support/call_harness.h"
#include "tests/support/eventually.h"

namespace stillvox::testing {
namespace {

using ::testing::UnorderedElementsAre;

// A batch has room for four jobs, and none ends until Finish.
class GpuBatchingTest : public ::testing::Test {
 protected:
  ~GpuBatchingTest() override { gpus_->Release(); }

  void Start(int gpus, const BatchLimits& limits = {4 * kVoxels, 32}) {
    gpus_.emplace(gpus, /*gpu=*/true);
    core_.emplace(Core::Options{.models = around_.folder.path(), .engine = {.batch = limits}},
                  around_.clock.clock(), around_.pool.executor(), around_);
    WriteFakeModel(around_.folder.path() / "model", {});
    ASSERT_TRUE(core_->Start(*gpus_).ok());
    ASSERT_THAT(core_->RefreshModels(false).errors, ::testing::IsEmpty());
    core_->calls().Serve();
    gpus_->SetHook([this](std::span<TileTask> tiles) {
      const std::lock_guard lock(mutex_);
      sizes_.push_back(tiles.size());
      return absl::OkStatus();
    });
    gpus_->Hold();
    for (int batches = 1; batches <= 2 * gpus; ++batches) {
      Submit();
      gpus_->AwaitHeld(batches);
    }
  }

  void Submit(Priority priority = Priority::kNormal) {
    const std::span<float> result = results_.emplace_back(kVoxels);
    jobs_.push_back(core_->Submit({{.x = 8, .y = 8, .z = 8, .priority = priority},
                                   {std::as_bytes(std::span(image_))},
                                   {std::as_writable_bytes(result)}}));
  }

  void Queue(int jobs) {
    for (int queued = 1; queued <= jobs; ++queued) {
      Submit();
      ASSERT_TRUE(Eventually([&] { return core_->engine().stats().queued_tiles == queued; }));
    }
  }

  // Returns the size of each batch.
  std::vector<size_t> Finish() {
    gpus_->Release();
    for (const auto& job : jobs_) EXPECT_TRUE(job->Wait().ok());
    const std::lock_guard lock(mutex_);
    return sizes_;
  }

  static constexpr int64_t kVoxels = 512;
  const std::vector<float> image_ = std::vector<float>(kVoxels, 1);
  std::deque<std::vector<float>> results_;
  std::mutex mutex_;
  std::vector<size_t> sizes_;
  Surroundings around_{1};
  std::optional<FakeRuntime> gpus_;
  std::optional<Core> core_;
  std::vector<std::unique_ptr<Submission>> jobs_;
};

TEST_F(GpuBatchingTest, AThirdBatchStartsWhenItHasItsVoxels) {
  Start(1);
  Queue(3);
  Submit();
  gpus_->AwaitHeld(3);
  EXPECT_THAT(Finish(), UnorderedElementsAre(1, 1, 4));
}

TEST_F(GpuBatchingTest, AThirdBatchStartsWhenItHasItsTiles) {
  Start(1, {100 * kVoxels, 2});
  Queue(1);
  Submit();
  gpus_->AwaitHeld(3);
  EXPECT_THAT(Finish(), UnorderedElementsAre(1, 1, 2));
}

TEST_F(GpuBatchingTest, ABatchThatIsNotFullStartsWhenAnotherEnds) {
  Start(1);
  Queue(2);
  gpus_->LetThrough(1);
  gpus_->AwaitHeld(2);
  EXPECT_THAT(Finish(), UnorderedElementsAre(1, 1, 2));
}

TEST_F(GpuBatchingTest, AnUrgentJobTakesTheFreeWorkerAtOnce) {
  Start(1);
  Queue(1);
  Submit(Priority::kUrgent);
  gpus_->AwaitHeld(3);
  EXPECT_EQ(core_->engine().stats().queued_tiles, 1);
  EXPECT_THAT(Finish(), UnorderedElementsAre(1, 1, 1, 1));
}

TEST_F(GpuBatchingTest, NoTileWaitsUntilEveryGpuHasTwoBatches) {
  Start(4);
  Queue(3);
  EXPECT_THAT(Finish(), UnorderedElementsAre(1, 1, 1, 1, 1, 1, 1, 1, 3));
}

}  // namespace
}  // namespace stillvox::testing
