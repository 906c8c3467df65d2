// Jobs that are submitted in the process, to models whose signatures the product's do not have.
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <latch>
#include <random>

#include "server/models/residual_unet/noise_policy.h"
#include "tests/support/call_harness.h"
#include "tests/support/eventually.h"

namespace stillvox::testing {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using Floats = std::vector<float>;

// Whole numbers, so that sums are exact in any order.
Floats Random(size_t count, int seed = 1) {
  std::minstd_rand random(seed);
  Floats values(count);
  for (float& value : values) value = random() % 1000;
  return values;
}

template <typename T>
std::span<const std::byte> In(const std::vector<T>& values) {
  return std::as_bytes(std::span(values));
}

std::span<std::byte> Out(Floats& values) { return std::as_writable_bytes(std::span(values)); }

class CoreTest : public ::testing::Test {
 protected:
  void Serve(const FakeKind& kind, const TileRule& tiling) {
    core_.runtime.AddKind("test", kind);
    WriteFakeModel(core_.folder.path() / "model", {.tiling = tiling, .kind = "test"});
    ASSERT_THAT(core_.RefreshModels(false).errors, ::testing::IsEmpty());
  }

  // The denoised image.
  Floats Run(const JobSpec& spec, const Floats& image, const std::vector<uint8_t>& mask = {}) {
    Floats result(image.size());
    summary_ = core_.Submit({spec, {In(image), {}, In(mask)}, {Out(result)}})->Wait();
    return result;
  }

  void TearDown() override {
    EXPECT_TRUE(Eventually([&] { return core_.idle(); }));
  }

  TestCore core_{
      {.model = {.tiling = {2, 2, 1000}, .shift = 1},
       .engine = {.workers_per_device = 3, .batch = {3000, 4}, .watchdog_timeout = Seconds(1)}}};
  absl::StatusOr<Summary> summary_;
};

TEST_F(CoreTest, AJobGivesItsProgressMapsAndSummary) {
  const Floats image = Random(size_t{70} * 64 * 64);
  Floats residual(image.size()), sigma(image.size());
  Progress last;
  const auto job = core_.Submit({{.x = 70, .y = 64, .z = 64, .outputs = {{"residual"}, {"sigma"}}},
                                 {In(image)},
                                 {Out(residual), Out(sigma)},
                                 [&](const Progress& now) { last = now; }});
  const absl::StatusOr<Summary> summary = job->Wait();
  ASSERT_TRUE(summary.ok()) << summary.status();
  EXPECT_EQ(residual, Floats(image.size(), -1));
  EXPECT_EQ(sigma, Floats(image.size(), kFakeEstimatedSigma));
  EXPECT_EQ(summary->noise_model, NoiseModel::kRician);
  EXPECT_GT(last.tiles, 100);
  EXPECT_EQ(last.tiles_done, last.tiles);
}

TEST_F(CoreTest, ACancelledJobEndsWithoutWaitingForItsDevice) {
  const Floats image = Random(8000);
  Floats result(image.size());
  core_.runtime.Hold();
  const auto job = core_.Submit({{.x = 20, .y = 20, .z = 20}, {In(image)}, {Out(result)}});
  core_.runtime.AwaitHeld();
  job->Cancel();
  EXPECT_TRUE(absl::IsCancelled(job->Wait().status()));
  core_.runtime.Release();
  EXPECT_TRUE(Eventually([&] { return core_.idle(); }));
  EXPECT_THAT(result, Each(0));
}

TEST_F(CoreTest, BuffersMayGoAsSoonAsTheirSubmissionHas) {
  for (int spins = 0; spins < 100; ++spins) {
    const Floats image = Random(8000);
    Floats result(image.size());
    const auto job = core_.Submit({{.x = 20, .y = 20, .z = 20}, {In(image)}, {Out(result)}});
    for (int spin = 0; spin < spins; ++spin) std::this_thread::yield();
  }
  EXPECT_EQ(Run({.x = 1, .y = 1, .z = 1}, {5}), Floats{6});
}

TEST_F(CoreTest, WrongBuffersAndADrainingCoreAreErrors) {
  const auto error = [&](size_t input, const std::vector<size_t>& outputs) {
    const Floats image(input);
    Floats room(100);
    JobRequest request{{.x = 2, .y = 2, .z = 2}, {In(image)}};
    for (const size_t size : outputs) request.outputs.push_back(Out(room).first(4 * size));
    return core_.Submit(request)->Wait().status().ToString();
  };
  EXPECT_THAT(error(7, {8}), HasSubstr("too short"));
  EXPECT_THAT(error(9, {8}), HasSubstr("too long"));
  EXPECT_THAT(error(8, {7}), HasSubstr("'denoised' has 28 bytes; it must have 32"));
  EXPECT_THAT(error(8, {}), HasSubstr("0 buffers"));
  EXPECT_EQ(error(8, {8}), "OK");
  core_.calls().Drain();
  EXPECT_THAT(error(8, {8}), HasSubstr("UNAVAILABLE"));
}

// Each frame takes a quarter of the next. Its sigma is the one that it is given.
void MixFrames(TileTask& task) {
  const Floats before(task.image.begin(), task.image.end());
  const size_t part = before.size() / task.parts;
  const size_t frame = part / task.frames;
  for (size_t i = 0; i < before.size(); ++i) {
    task.image[i] = 0.75F * before[i] + 0.25F * before[i / part * part + (i + frame) % part];
  }
}

TEST_F(CoreTest, AModelMixesFramesAndIsTiledInSpace) {
  constexpr int64_t kMaxVoxels = 12'000;
  std::mt19937 random(1);
  for (int trial = 0; trial < 24; ++trial) {
    const int64_t channels = 1 + trial % 2;
    const bool complex = trial % 3 > 0;
    const bool takes_complex = trial % 3 == 2;
    Serve(
        {{.input_channels = channels, .max_frames = 20, .takes_complex = takes_complex}, MixFrames},
        {1, 2, kMaxVoxels});
    std::atomic<int> tasks = 0;
    const JobSpec spec{.x = 14 + random() % 9,
                       .y = 14 + random() % 9,
                       .z = 14 + random() % 9,
                       .channels = 2,
                       .frames = 5 + random() % 16,
                       .voxel_type = complex ? VoxelType::kComplex64 : VoxelType::kFloat32,
                       .sigma_map = MapMode::kPerVolume,
                       .outputs = {{"denoised"}, {"sigma"}}};
    core_.runtime.SetHook([&](std::span<TileTask> batch) {
      for (const TileTask& task : batch) {
        EXPECT_EQ(task.frames, spec.frames);
        EXPECT_EQ(task.parts, takes_complex ? 2 : 1);
        EXPECT_LE(task.frames * task.extent.voxels(), kMaxVoxels);
        tasks += task.stack == 0 && task.part == 0;
      }
      return absl::OkStatus();
    });
    const Floats map = Random(spec.x * spec.y * spec.z * spec.channels * spec.frames, 2);
    const Floats image = Random(map.size() * (complex ? 2 : 1));
    Floats result(image.size()), sigma(map.size()), expected(image.size());
    const absl::Status status =
        core_.Submit({spec, {In(image), In(map)}, {Out(result), Out(sigma)}})->Wait().status();
    core_.runtime.SetHook(nullptr);
    ASSERT_TRUE(status.ok()) << status;
    for (size_t i = 0; i < image.size(); ++i) {
      expected[i] =
          0.75F * image[i] + 0.25F * image[(i + image.size() / spec.frames) % image.size()];
    }
    EXPECT_TRUE(result == expected) << trial;
    EXPECT_TRUE(sigma == map) << trial;
    EXPECT_GT(tasks, 1);
  }
}

TEST_F(CoreTest, EachVolumeOfAJointTileKeepsItsOwnSigma) {
  for (const MapMode g_factor : {MapMode::kNone, MapMode::kShared}) {
    Serve({{.input_channels = 2, .max_frames = 20, .supports_g_factor = true}, MixFrames},
          {1, 2, 12'000});
    constexpr size_t kVolume = size_t{20} * 20 * 20;
    const Floats image = Random(6 * kVolume);
    const Floats map = g_factor == MapMode::kNone ? Floats() : Random(kVolume, 2);
    Floats sigma(image.size()), expected(image.size());
    const JobSpec spec{.x = 20,
                       .y = 20,
                       .z = 20,
                       .channels = 2,
                       .frames = 3,
                       .outputs = {{"sigma"}},
                       .volume_sigmas = {{0.5, 1, 1.5, 2, 2.5, 3}},
                       .g_factor = g_factor,
                       .sigma_scale = 2};
    const absl::Status status =
        core_.Submit({spec, {In(image), {}, {}, In(map)}, {Out(sigma)}})->Wait().status();
    ASSERT_TRUE(status.ok()) << status;
    for (size_t i = 0; i < image.size(); ++i) {
      const size_t number = i / kVolume + 1;
      expected[i] = static_cast<float>(number) * (map.empty() ? 1 : map[i % kVolume]);
    }
    EXPECT_TRUE(sigma == expected);
  }
}

TEST_F(CoreTest, AModelWithNoUseForSigmaRefusesItsControls) {
  Serve({{.sigma = SigmaUse::kNone}, MixFrames}, {1, 2, 12'000});
  Run({.x = 1, .y = 1, .z = 1, .sigma = 1, .sigma_scale = 2}, {5});
  EXPECT_THAT(summary_.status().ToString(),
              HasSubstr("sigma_scale is set, but this model takes no"));
  Run({.x = 1, .y = 1, .z = 1, .volume_sigmas = std::vector{2.0}}, {5});
  EXPECT_THAT(summary_.status().ToString(), HasSubstr("volume_sigmas is set, but this model"));
}

TEST_F(CoreTest, ASeriesMustBeWithinItsModelsFrames) {
  Serve({{.min_frames = 3, .max_frames = 20}, MixFrames}, {1, 2, 12'000});
  Run({.x = 1, .y = 1, .z = 1, .frames = 2}, Floats(2));
  EXPECT_THAT(summary_.status().ToString(), HasSubstr("needs at least 3"));
  Run({.x = 1, .y = 1, .z = 1, .frames = 21}, Floats(21));
  EXPECT_THAT(summary_.status().ToString(), HasSubstr("limit is 20"));

  WriteFakeModel(core_.folder.path() / "model", {.tiling = {1, 2, 1000}, .kind = "test"});
  EXPECT_THAT(core_.RefreshModels(false).errors.at(0).message(), HasSubstr("too small"));
}

// Adds the job's brightest voxel over 1024 to each voxel, and 1 more if the noise is Rician.
FakeKind AddsTheBrightest() {
  const auto floats = [](std::span<std::byte> bytes) {
    return reinterpret_cast<float*>(bytes.data());
  };
  return {
      {.max_frames = 4,
       .noise_policy = residual_unet::RicianUnlessNegative,
       .first_pass = [](const JobPlan&) { return FirstPassBytes{sizeof(float), sizeof(float)}; }},
      [=](TileTask& task) {
        const float rician = task.noise_model == NoiseModel::kRician ? 1024 : 0;
        if (task.pass == Pass::kFirst) {
          float& brightest = *floats(task.findings);
          brightest = std::max(brightest, std::ranges::max(task.image) + rician);
          return;
        }
        const float brightest = *reinterpret_cast<const float*>(task.conclusion.data());
        for (float& value : task.image) value += brightest / 1024;
      },
      [=](const FirstPass& pass) {
        float& brightest = *floats(pass.conclusion);
        for (int64_t tile = 0; tile < pass.job.tiles(); ++tile) {
          brightest = std::max(brightest, *floats(pass.FindingsOf(tile)));
        }
        return brightest > 1e6F ? absl::InternalError("too bright") : absl::OkStatus();
      }};
}

Floats Plus(Floats values, float shift) {
  for (float& value : values) value += shift;
  return values;
}

TEST_F(CoreTest, EveryTileReadsWhatTheFirstPassFoundInAnother) {
  Serve(AddsTheBrightest(), {1, 2, 3000});
  JobSpec spec{
      .x = 20, .y = 20, .z = 20, .channels = 2, .frames = 3, .noise_model = NoiseModel::kGaussian};
  Floats image = Random(48'000);
  // Each job gets the memory of the one before, which found more.
  for (const float brightest : {2e6F, 8192.0F, 4096.0F}) {
    image.back() = brightest;
    const Floats result = Run(spec, image);
    if (brightest < 1e6F) {
      EXPECT_TRUE(result == Plus(image, brightest / 1024));
    } else {
      EXPECT_EQ(summary_.status().message(), "too bright");
    }
  }

  spec.mask_mode = MaskMode::kProvided;
  std::vector<uint8_t> mask(8000);
  mask[0] = 1;
  image[0] = 2048;
  EXPECT_EQ(Run(spec, image, mask)[0], 2050);
}

TEST_F(CoreTest, JobsInEitherPassShareTheWorkers) {
  Serve(AddsTheBrightest(), {1, 2, 3000});
  std::vector<std::jthread> threads(4);
  for (int i = 0; i < 4; ++i) {
    threads[i] = std::jthread([&, i] {
      const JobSpec spec{.x = 9, .y = 9, .z = 50, .noise_model = NoiseModel::kGaussian};
      Floats image = Random(4050), result(4050);
      image[i] = 1024 * (i + 1);
      for (int job = 0; job < 30; ++job) {
        const auto submission = core_.Submit({spec, {In(image)}, {Out(result)}});
        if (job % 3 == 0) continue;
        EXPECT_TRUE(submission->Wait().ok());
        EXPECT_TRUE(result == Plus(image, i + 1));
      }
    });
  }
}

TEST_F(CoreTest, TheFirstPassRunsDuringTheUploadAndStartsAgainWithAnotherNoiseModel) {
  Serve(AddsTheBrightest(), {1, 2, 3000});
  Floats image = Random(size_t{64} * 200);
  image.front() = 2048;
  image.back() = -1;
  core_.runtime.Hold();
  FakeClient client(core_);
  client.SendHeader({.x = 8, .y = 8, .z = 200});
  client.SendChunk(In(image).first(40'000));
  core_.runtime.AwaitHeld();
  client.SendChunk(In(image).subspan(40'000));
  client.CloseInput();
  core_.runtime.Release();
  EXPECT_TRUE(client.AwaitEnd().output() == Plus(image, 2));
}

TEST_F(CoreTest, TheWatchdogSeesAConclusionThatHangs) {
  std::latch reached(1), released(1);
  FakeKind kind = AddsTheBrightest();
  kind.conclude = [&](const FirstPass& pass) {
    if (pass.job.extent.x == 1) {
      reached.count_down();
      released.wait();
    }
    return absl::OkStatus();
  };
  Serve(kind, {1, 2, 3000});
  const Floats image(1);
  Floats result(1);
  const auto job = core_.Submit({{.x = 1, .y = 1, .z = 1}, {In(image)}, {Out(result)}});
  reached.wait();
  // A longer time would also stall the client, if a notice is still on its way to it.
  core_.clock.Advance(Seconds(2));
  EXPECT_FALSE(core_.Tick().ok());
  EXPECT_TRUE(absl::IsUnavailable(job->Wait().status()));
  released.count_down();
  EXPECT_TRUE(Eventually([&] { return core_.idle(); }));
}

TEST_F(CoreTest, AModelThatChoosesEachTilesNoiseHoldsNothingBack) {
  const auto choose = [](TileTask& task) {
    if (task.noise_model != NoiseModel::kUnspecified) return;
    task.noise_model =
        std::ranges::min(task.image) < 0 ? NoiseModel::kGaussian : NoiseModel::kRician;
  };
  Serve({{}, choose}, {2, 2, 1000});
  Floats image = Random(size_t{64} * 200);
  for (const float last : {-1, 1}) {
    image.back() = last;
    FakeClient client(core_);
    client.SendHeader({.x = 8, .y = 8, .z = 200});
    client.SendChunk(In(image).first(40'000));
    client.Await(
        [](const Answer& answer) { return answer.accepted && !answer.outputs[0].empty(); });
    client.SendChunk(In(image).subspan(40'000));
    client.CloseInput();
    EXPECT_EQ(client.AwaitEnd().summary->noise_model,
              last < 0 ? NoiseModel::kGaussian : NoiseModel::kRician);
  }
}

TEST_F(CoreTest, NothingOutsideTheMaskReachesAModelThatTakesIt) {
  // Each voxel becomes the mean of those inside the mask.
  const auto average = [](TileTask& task) {
    if (task.mask.empty()) return;
    float sum = 0;
    for (size_t i = 0; i < task.mask.size(); ++i) sum += task.mask[i] != 0 ? task.image[i] : 0;
    std::ranges::fill(task.image, sum / std::ranges::count(task.mask, 1));
  };
  Serve({{.takes_mask = true}, average}, {4, 4, 32768});
  // The first is cropped to the mask, and the second is not.
  for (const int64_t side : {32, 8}) {
    const int64_t at = Box{{}, {side, side, side}}.IndexOf({side - 4, side - 3, side - 2});
    Floats image(side * side * side, 500);
    std::vector<uint8_t> mask(image.size());
    mask[at] = mask[at + 1] = mask[at + 2] = 1;
    image[at] = NAN;
    image[at + 1] = 3;
    image[at + 2] = 9;
    const auto size = static_cast<uint64_t>(side);
    const Floats result =
        Run({.x = size, .y = size, .z = size, .mask_mode = MaskMode::kProvided}, image, mask);
    EXPECT_TRUE(std::isnan(result[at]));
    EXPECT_EQ(result[at + 1], 5);
    EXPECT_EQ(result[at + 3], 500);
  }
}

}  // namespace
}  // namespace stillvox::testing
