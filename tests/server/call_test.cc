// The engine and its calls together, with threads but without gRPC. This is what TSan checks.
#include <gmock/gmock.h>

#include <atomic>
#include <deque>
#include <fstream>
#include <latch>
#include <random>

#include "tests/support/call_harness.h"
#include "tests/support/eventually.h"

namespace stillvox::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::SizeIs;
using Code = absl::StatusCode;

struct Volume {
  Volume(uint64_t x, uint64_t y, uint64_t z, int seed = 0)
      : spec{.x = x, .y = y, .z = z, .noise_model = NoiseModel::kGaussian}, voxels(x * y * z) {
    std::minstd_rand random(seed + 1);
    for (float& value : voxels) value = random() % 1000;
  }

  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(voxels)); }

  Answer Run(TestCore& core) const {
    FakeClient client(core);
    client.SendJob(spec, bytes());
    return client.AwaitEnd();
  }

  JobSpec spec;
  std::vector<float> voxels;
};

// Its result depends on each tile as a whole, so that a wrong cut or blend shows.
const FakeModelSpec kByTile{.tiling = {2, 2, 1000}, .mean_gain = 0.01F};

void ExpectIdle(const TestCore& core) {
  EXPECT_TRUE(Eventually([&] { return core.idle(); }));
}

void Advance(TestCore& core, double seconds) {
  core.clock.Advance(Seconds(seconds));
  core.calls().CheckStalls();
}

TEST(CallTest, BitsDoNotDependOnWorkersDevicesOrCancelledMates) {
  const std::vector<Volume> volumes = {{23, 19, 31, 1}, {8, 8, 8, 2}, {3, 50, 41, 3}};
  std::vector<std::vector<float>> alone;
  alone.reserve(volumes.size());
  TestCore single({.model = kByTile});
  for (const Volume& volume : volumes) alone.push_back(volume.Run(single).output());

  TestCore core({.model = kByTile,
                 .engine = {.workers_per_device = 3, .batch = {3000, 8}},
                 .devices = 2,
                 .memory_budget = 1 << 20});
  std::atomic<int> right = 0;
  const auto send_jobs = [&](int seed) {
    std::mt19937 random(seed);
    for (int i = 0; i < 150; ++i) {
      const size_t index = random() % volumes.size();
      FakeClient client(core);
      std::jthread canceller;
      if (random() % 2) {
        canceller = std::jthread([&client, spins = random() % 200] {
          for (size_t spin = 0; spin < spins; ++spin) std::this_thread::yield();
          client.Cancel();
        });
      }
      client.SendHeader(volumes[index].spec);
      for (auto rest = volumes[index].bytes(); !rest.empty();) {
        const size_t size = std::min<size_t>(rest.size(), 1 + random() % 9000);
        client.SendChunk(rest.first(size));
        rest = rest.subspan(size);
      }
      client.CloseInput();
      core.calls().CheckStalls();
      const Answer answer = client.AwaitEnd();
      if (answer.ending->status.ok()) {
        EXPECT_EQ(answer.output(), alone[index]);
        ++right;
      } else {
        EXPECT_TRUE(canceller.joinable() || !answer.accepted) << answer.ending->status;
      }
    }
  };
  {
    std::vector<std::jthread> threads(8);
    for (int i = 0; i < 8; ++i) threads[i] = std::jthread(send_jobs, i);
  }
  EXPECT_GT(right, 50);
  ExpectIdle(core);
}

TEST(CallTest, OneQueueFeedsEveryWorkerOfEveryDevice) {
  TestCore core(
      {.model = kByTile, .engine = {.workers_per_device = 2, .batch = {0, 1}}, .devices = 2});
  const Volume volume(20, 20, 20);
  core.runtime.Hold();
  FakeClient client(core);
  client.SendJob(volume.spec, volume.bytes());
  core.runtime.AwaitHeld(4);
  core.clock.Advance(Seconds(3));
  core.runtime.Release();
  EXPECT_TRUE(client.AwaitEnd().ending->status.ok());
  for (const auto& device : core.engine().stats().devices) EXPECT_EQ(device.busy, Seconds(3));
}

TEST(CallTest, ALateNegativeVoxelRedoesTheTilesThatRanAsRician) {
  TestCore core({.model = {.tiling = {2, 2, 1000}, .rician_shift = 1},
                 .engine = {.workers_per_device = 2, .batch = {0, 1}}});
  Volume volume(8, 8, 200);
  volume.spec.noise_model = NoiseModel::kUnspecified;
  volume.voxels.back() = -1;
  core.runtime.Hold();
  FakeClient client(core);
  client.SendHeader(volume.spec);
  client.SendChunk(volume.bytes().first(40'000));
  core.runtime.LetThrough(3);
  core.runtime.AwaitHeld(2);
  client.SendChunk(volume.bytes().subspan(40'000));
  client.CloseInput();
  core.runtime.Release();
  EXPECT_EQ(client.AwaitEnd().output(), volume.voxels);
}

TEST(CallTest, TilesOfAirDoNotRunAndTheRestAreCropped) {
  TestCore core({.model = {.tiling = {4, 4, 32768}, .shift = 1}});
  std::vector<Extent> extents;
  core.runtime.SetHook([&](std::span<TileTask> tiles) {
    for (const TileTask& tile : tiles) extents.push_back(tile.extent);
    return absl::OkStatus();
  });
  Volume volume(32, 32, 200);
  volume.spec.mask_mode = MaskMode::kProvided;
  std::vector<std::byte> mask(volume.voxels.size());
  const int64_t marked = Box{{}, {32, 32, 200}}.IndexOf({12, 16, 12});
  mask[marked] = std::byte{1};
  FakeClient client(core);
  client.SendHeader(volume.spec);
  client.SendChunk(mask, Input::kMask);
  client.SendChunk(volume.bytes());
  client.CloseInput();
  volume.voxels[marked] += 1;
  EXPECT_EQ(client.AwaitEnd().output(), volume.voxels);
  EXPECT_EQ(extents, (std::vector<Extent>{{8, 16, 8}}));
}

TEST(CallTest, ASlowClientIsNotAStalledOne) {
  TestCore core;
  const Volume volume(128, 128, 64);
  FakeClient client(core);
  client.SendHeader(volume.spec);
  for (size_t at = 0; at < volume.bytes().size(); at += 1 << 20) {
    Advance(core, 29);
    client.SendChunk(volume.bytes().subspan(at, 1 << 20));
  }
  client.CloseInput();
  EXPECT_EQ(client.AwaitEnd().output(), volume.voxels);
}

// At the least rate a MiB earns 32 s, and the timeout is 30 s.
TEST(CallTest, AMessageThatIsUnderWayGetsTheTimeOfItsBytes) {
  TestCore core;
  const Volume volume(128, 128, 64);
  FakeClient steady(core), cut(core), endless(core), trickle(core);
  for (FakeClient* client : {&steady, &cut, &endless, &trickle}) {
    client->SetCarrying(true);
    client->SendHeader(volume.spec);
  }
  const auto stalled = [](FakeClient& client) {
    return absl::IsDeadlineExceeded(client.AwaitEnd().ending->status);
  };
  core.pool.AwaitIdle();
  Advance(core, 100);
  for (FakeClient* client : {&steady, &cut, &endless, &trickle}) {
    ASSERT_FALSE(client->answer().ending);
  }
  trickle.SendChunk(volume.bytes().first(1 << 20));
  EXPECT_TRUE(stalled(trickle));
  cut.SetCarrying(false);
  Advance(core, 1);
  EXPECT_TRUE(stalled(cut));
  steady.SendChunk(volume.bytes());
  steady.CloseInput();
  EXPECT_EQ(steady.AwaitEnd().output(), volume.voxels);
  Advance(core, 56);
  EXPECT_FALSE(endless.answer().ending);
  Advance(core, 2);
  EXPECT_TRUE(stalled(endless));
}

TEST(CallTest, WaitingOnTheServerIsNotAStall) {
  TestCore core({.memory_budget = 64 << 10});
  const Volume volume(18, 18, 18);
  core.runtime.Hold();
  FakeClient computing(core), waiting(core);
  computing.SendHeader(volume.spec);
  computing.SendChunk(volume.bytes());
  waiting.SendHeader(volume.spec);
  core.runtime.AwaitHeld();
  // The acceptance is a write, and must have ended before the clock jumps.
  core.pool.AwaitIdle();
  Advance(core, 800);
  EXPECT_FALSE(waiting.answer().accepted);
  core.runtime.Release();
  computing.CloseInput();
  EXPECT_EQ(computing.AwaitEnd().output(), volume.voxels);
  waiting.SendChunk(volume.bytes());
  waiting.CloseInput();
  EXPECT_EQ(waiting.AwaitEnd().output(), volume.voxels);
}

TEST(CallTest, AReaderThatStopsHoldsNoWorkerAndTimesOut) {
  TestCore core;
  const Volume volume(40, 40, 40);
  FakeClient deaf(core);
  deaf.SetReading(false);
  deaf.SendJob(volume.spec, volume.bytes());
  EXPECT_EQ(volume.Run(core).output(), volume.voxels);
  Advance(core, 29);
  EXPECT_FALSE(deaf.answer().ending);
  Advance(core, 2);
  EXPECT_THAT(deaf.AwaitEnd().ending->status.message(), HasSubstr("stalled while reading"));
  ExpectIdle(core);
}

TEST(CallTest, AnErrorReachesAClientThatWritesEverythingFirst) {
  TestCore core;
  const Volume volume(4, 4, 4);
  FakeClient client(core);
  client.SetReading(false);
  client.SendHeader(volume.spec);
  for (int i = 0; i < 5; ++i) EXPECT_TRUE(client.SendChunk(volume.bytes()));
  EXPECT_TRUE(Eventually([&] { return core.memory().stats().reserved == 0; }));
  client.SetReading(true);
  EXPECT_THAT(client.AwaitEnd().ending->status.message(), HasSubstr("too long"));
}

TEST(CallTest, TheBacklogAndTheRetryHintFollowThePace) {
  TestCore core({.engine = {.batch = {0, 1}}, .memory_budget = 80 << 10});
  core.runtime.SetHook([&](auto) { return core.clock.Advance(Seconds(1)), absl::OkStatus(); });
  Volume volume(10, 10, 10);
  ASSERT_TRUE(volume.Run(core).summary);
  volume.spec.frames = 7;
  FakeClient admitted(core), waiting(core), refused(core);
  for (FakeClient* client : {&admitted, &waiting, &refused}) client->SendHeader(volume.spec);
  EXPECT_NEAR(core.engine().Backlog().count(), 7, 1e-6);
  EXPECT_NEAR(refused.AwaitEnd().ending->retry_after->count(), 7, 1e-6);
}

TEST(JobMemoryTest, ReusesBlocksAndKeepsThemWithinTheBudget) {
  FakeClock clock;
  JobMemory memory(1 << 20, clock.clock());
  const auto first_byte_of = [&](int64_t bytes) {
    const auto lease = memory.Request(bytes, false, nullptr);
    EXPECT_TRUE(lease->Map().ok());
    return std::exchange(*lease->data(), std::byte{1});
  };
  EXPECT_EQ(first_byte_of(600'000), std::byte{0});
  EXPECT_EQ(first_byte_of(600'100), std::byte{1});
  EXPECT_EQ(first_byte_of(512 << 10), std::byte{0});
  memory.Trim();
  EXPECT_EQ(memory.stats().kept, 512 << 10);
  clock.Advance(2 * JobMemory::kKeepTime);
  memory.Trim();
  EXPECT_EQ(memory.stats().kept, 0);
}

TEST(JobMemoryTest, LocksABlockOnceWhenItIsReusedAndUnlocksItBeforeUnmapping) {
  for (const bool refused : {false, true}) {
    std::string events;
    const auto lock = [&](std::span<std::byte> block) -> std::shared_ptr<void> {
      events += 'L';
      if (refused) return nullptr;
      // Reading a block that has been unmapped would crash.
      return {block.data(), [&](const std::byte* data) { events += static_cast<char>(*data); }};
    };
    {
      FakeClock clock;
      JobMemory memory(1 << 20, clock.clock());
      for (int job = 0; job < 3; ++job) {
        const auto lease = memory.Request(600'000, false, nullptr);
        ASSERT_TRUE(lease->Map().ok());
        *lease->data() = std::byte{'U'};
        lease->PageLock(lock);
        lease->PageLock(lock);
        events += 'j';
      }
    }
    EXPECT_EQ(events, refused ? "jLjj" : "jLjjU");
  }
}

TEST(JobMemoryTest, UnlockingThatHangsHoldsUpOnlyTheJobThatNeedsTheRoom) {
  std::latch device(1);
  TestCore core({.memory_budget = 1 << 20});
  for (int job = 0; job < 2; ++job) {
    const auto lease = core.memory().Request(600'000, false, nullptr);
    ASSERT_TRUE(lease->Map().ok());
    lease->PageLock([&](std::span<std::byte> block) {
      return std::shared_ptr<void>(block.data(), [&](void*) { device.wait(); });
    });
  }
  const Volume large(32, 32, 80), small(8, 8, 8);
  FakeClient client(core);
  client.SendHeader(large.spec);
  Advance(core, 100);
  core.memory().Trim();
  EXPECT_EQ(small.Run(core).output(), small.voxels);
  EXPECT_FALSE(client.answer().accepted);
  device.count_down();
  client.SendChunk(large.bytes());
  client.CloseInput();
  EXPECT_EQ(client.AwaitEnd().output(), large.voxels);
}

float ShiftOf(TestCore& core, const char* name, uint32_t version = 0) {
  Volume volume(1, 1, 1);
  volume.spec.model = name;
  volume.spec.model_version = version;
  const Answer answer = volume.Run(core);
  return answer.summary ? answer.output()[0] - volume.voxels[0] : -1;
}

TEST(ModelStoreTest, FollowsTheFolderAndKeepsWhatWorks) {
  namespace fs = std::filesystem;
  TestCore core;
  const fs::path& root = core.folder.path();
  WriteFakeModel(root / "b/2", {.name = "b", .version = 2, .shift = 2});
  WriteFakeModel(root / ".hidden", {.name = "b", .version = 9});
  EXPECT_THAT(core.RefreshModels(false).loaded, SizeIs(1));
  EXPECT_THAT(core.RefreshModels(false).loaded, SizeIs(0));
  EXPECT_EQ(ShiftOf(core, ""), 0);
  EXPECT_EQ(ShiftOf(core, "b"), 2);

  WriteFakeModel(root / "twin", {.name = "b", .version = 2, .shift = 5});
  EXPECT_THAT(core.RefreshModels(false).errors.at(0).message(), HasSubstr("is also in"));
  EXPECT_THAT(core.RefreshModels(false).errors, SizeIs(0));
  fs::remove_all(root / "b");
  EXPECT_THAT(core.RefreshModels(false).dropped, SizeIs(1));
  EXPECT_EQ(ShiftOf(core, "b"), 5);

  // A version is replaced by a broken one in another folder.
  fs::rename(root / "twin", root / "next");
  std::ofstream(root / "next/manifest.json") << "{";
  EXPECT_THAT(core.RefreshModels(false).errors, SizeIs(1));
  EXPECT_EQ(ShiftOf(core, "b"), 5);
  WriteFakeModel(root / "next", {.name = "b", .version = 3, .shift = 3});
  fs::remove_all(root / "model");
  EXPECT_THAT(core.RefreshModels(false).dropped, SizeIs(2));
  EXPECT_EQ(ShiftOf(core, "b", 2), -1);
  EXPECT_EQ(ShiftOf(core, "b"), 3);
  EXPECT_EQ(ShiftOf(core, ""), -1);

  fs::remove_all(root / "next");
  EXPECT_EQ(core.RefreshModels(false).errors.at(0).code(), Code::kNotFound);
  EXPECT_EQ(ShiftOf(core, "b"), 3);
}

TEST(ModelCheckTest, ADeviceOrWorkerThatComputesWronglyIsCaught) {
  TestCore core({.engine = {.workers_per_device = 2}});
  FakeRuntime reference;
  const auto error_if_runs_are_off_by = [&](std::deque<float> errors) {
    core.runtime.SetHook([&](std::span<TileTask> tiles) {
      for (float& value : tiles[0].image) value += errors.front();
      errors.pop_front();
      return absl::OkStatus();
    });
    WriteFakeModel(core.folder.path() / std::to_string(errors.back()), {.name = "new"});
    const std::vector<absl::Status> found = core.RefreshModels(false, &reference).errors;
    return found.empty() ? "" : found[0].ToString();
  };
  EXPECT_THAT(error_if_runs_are_off_by({10, 10}), HasSubstr("that of the CPU"));
  EXPECT_THAT(error_if_runs_are_off_by({0, 0.01F}), HasSubstr("that of another worker"));
  EXPECT_THAT(error_if_runs_are_off_by({90, 90}), HasSubstr("the clean phantom"));
  EXPECT_EQ(error_if_runs_are_off_by({1, 1}), "");
}

}  // namespace
}  // namespace stillvox::testing
