// Faults that need a backend under the test's control, against the real server over loopback.
#include <gmock/gmock.h>

#include <cmath>
#include <deque>
#include <mutex>
#include <random>

#include "client/load/summary.h"
#include "stillvox/client.h"
#include "tests/support/eventually.h"
#include "tests/support/test_server.h"

namespace stillvox::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Code = absl::StatusCode;
using Image = std::vector<float>;

Image Noise(size_t voxels, int seed) {
  std::minstd_rand random(seed + 1);
  Image image(voxels);
  for (float& value : image) value = random() % 1000;
  return image;
}

// As bytes, so that NaN equals itself.
std::string Bits(const absl::StatusOr<client::Result>& result) {
  if (!result.ok()) {
    ADD_FAILURE() << result.status();
    return "";
  }
  const std::span<const std::byte> bytes = result->outputs[0].bytes;
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// One worker, and a model whose result depends on each tile as a whole. A slice is 8 x 8.
class SchedulingTest : public ::testing::Test {
 protected:
  void Start(int64_t batch_tiles, int64_t memory_budget = 64 << 20) {
    Settings settings = TestSettings();
    settings.engine.batch.tiles = batch_tiles;
    settings.memory_budget = memory_budget;
    server_.emplace(FakeModelSpec{.tiling = {2, 2, 1024}, .mean_gain = 0.01F}, settings);
    client_.emplace(
        *client::Client::Create({.addresses = {server_->address()}, .retry = {.max_attempts = 1}}));
    fresh_ = Bits(Run(probe_));
    runtime().SetHook([this](std::span<TileTask> tiles) {
      const std::lock_guard lock(mutex_);
      batches_.emplace_back();
      for (const TileTask& tile : tiles) batches_.back().push_back(tile.image[0]);
      return absl::OkStatus();
    });
  }

  void TearDown() override {
    runtime().Release();
    EXPECT_TRUE(server_->BecomesIdle());
    EXPECT_EQ(Bits(Run(probe_)), fresh_);
  }

  static client::Job JobOf(const Image& image, client::Priority priority) {
    return {.image = client::View(image, {8, 8, image.size() / 64}),
            .noise_model = client::NoiseModel::kGaussian,
            .priority = priority};
  }

  absl::StatusOr<client::Result> Run(const Image& image) {
    return client_->Denoise(JobOf(image, client::Priority::kNormal));
  }

  // Occupies the worker, so that what is queued next shares its batches.
  client::Call Block(const Image& image, client::Priority priority = client::Priority::kNormal) {
    runtime().Hold();
    client::Call call = client_->DenoiseAsync(JobOf(image, priority));
    runtime().AwaitHeld();
    return call;
  }

  // Returns once a tile of the job is queued.
  client::Call Queue(const Image& image, client::Priority priority = client::Priority::kNormal) {
    const int64_t before = state().engine.queued_tiles;
    client::Call call = client_->DenoiseAsync(JobOf(image, priority));
    EXPECT_TRUE(Eventually([&] { return state().engine.queued_tiles > before; }));
    return call;
  }

  // Runs the one-tile images as one batch, in this order.
  std::vector<absl::StatusOr<client::Result>> RunTogether(const std::vector<Image>& images) {
    const client::Call blocker = Block(probe_);
    std::deque<client::Call> calls;
    for (const Image& image : images) calls.push_back(Queue(image));
    TakeBatches();
    runtime().Release();
    std::vector<absl::StatusOr<client::Result>> results(calls.size());
    for (size_t i = 0; i < calls.size(); ++i) results[i] = calls[i].Wait();
    EXPECT_EQ(TakeBatches().at(1).size(), images.size());
    return results;
  }

  // The first voxel of each tile that has run.
  std::vector<Image> TakeBatches() {
    const std::lock_guard lock(mutex_);
    return std::exchange(batches_, {});
  }

  FakeRuntime& runtime() { return server_->runtime(); }
  ServerState state() { return server_->server().state(); }

  std::mutex mutex_;
  std::vector<Image> batches_;
  const Image probe_ = Noise(64 * 5, 99);
  std::string fresh_;
  std::optional<TestServer> server_;
  std::optional<client::Client> client_;
};

TEST_F(SchedulingTest, TheSameBitsInEverySlotOfBigAndSmallBatches) {
  Start(8);
  for (const int size : {6, 2, 6}) {
    for (int slot = 0; slot < size; ++slot) {
      std::vector<Image> images(size);
      for (int i = 0; i < size; ++i) images[i] = i == slot ? probe_ : Noise(64 * (1 + 3 * i), i);
      EXPECT_EQ(Bits(RunTogether(images)[slot]), fresh_) << slot << " of " << size;
    }
  }
}

TEST_F(SchedulingTest, StrangeMatesHarmNobodyAndNothingLeaksThroughReusedBuffers) {
  Start(8);
  const size_t size = probe_.size();
  const auto results =
      RunTogether({Image(size, NAN), probe_, Image(size, 1e20F), Image(size, 0), probe_});
  EXPECT_EQ(Bits(results[1]), fresh_);
  EXPECT_EQ(Bits(results[4]), fresh_);
  EXPECT_EQ(results[0]->non_finite_voxels, size);
  const std::string zeros(size * sizeof(float), 0);
  EXPECT_EQ(Bits(results[3]), zeros);
  for (int i = 0; i < 5; ++i) EXPECT_EQ(Bits(Run(Image(size, 0))), zeros);
}

TEST_F(SchedulingTest, OnlyTheCulpritOfABatchFails) {
  Start(8);
  const auto results =
      RunTogether({probe_, Image(64, kOutOfMemoryVoxel), probe_, Image(64, kNanResultVoxel)});
  EXPECT_EQ(Bits(results[0]), fresh_);
  EXPECT_EQ(results[1].status().code(), Code::kResourceExhausted);
  EXPECT_EQ(Bits(results[2]), fresh_);
  EXPECT_THAT(results[3].status().message(), HasSubstr("is not finite"));
}

TEST_F(SchedulingTest, AnUrgentJobWaitsOnlyForTheBatchInFlight) {
  Start(1);
  const Image huge(64 * 500, 1), urgent(64 * 150, 2);
  const client::Call low = Block(huge, client::Priority::kLow);
  // Each image is one chunk, so its tiles are queued all at once.
  const client::Call first = Queue(urgent, client::Priority::kUrgent);
  runtime().Release();
  EXPECT_TRUE(first.Wait().ok() && low.Wait().ok());
  std::string order;
  for (const Image& batch : TakeBatches()) order += batch[0] == 1 ? 'l' : 'U';
  EXPECT_THAT(order, ::testing::MatchesRegex("lUUUUUUUUlU+l+"));
}

TEST_F(SchedulingTest, CancelledAndExpiredTilesNeverRun) {
  Start(1, 768 << 10);
  const Image running(64 * 500, 1), queued(64 * 500, 2), waiting(64 * 500, 3), late(64, 4);
  client::Call calls[] = {Block(running), Queue(queued),
                          client_->DenoiseAsync(JobOf(waiting, client::Priority::kNormal))};
  ASSERT_TRUE(Eventually([&] { return state().memory.waiting_jobs == 1; }));
  const auto expired =
      client_->Denoise(JobOf(late, client::Priority::kUrgent), {absl::Milliseconds(300)});
  EXPECT_EQ(expired.status().code(), Code::kDeadlineExceeded);
  for (client::Call& call : calls) {
    call.Cancel();
    EXPECT_EQ(call.Wait().status().code(), Code::kCancelled);
  }
  ASSERT_TRUE(Eventually([&] { return state().open_calls == 0; }));
  EXPECT_EQ(state().engine.queued_tiles, 0);
  runtime().Release();
  ASSERT_TRUE(server_->BecomesIdle());
  EXPECT_THAT(TakeBatches(), ElementsAre(ElementsAre(1)));
}

TEST_F(SchedulingTest, TenThousandRandomCancellations) {
  Start(4, 1 << 20);
  runtime().SetHook(nullptr);
  std::deque<load::Workload> workloads;
  for (const char* kind : {"12,cancel=0.7,expire=0.3", "20x20x24,cancel=0.7,expire=0.3,weight=0.5",
                           "9,cancel=1,priority=urgent,weight=0.5"}) {
    workloads.emplace_back(*load::ParseJobKind(kind), 2, 1);
  }
  load::Runner runner({.client = {.addresses = {server_->address()}}}, workloads, {});
  ASSERT_TRUE(runner.RunAlone().ok());
  int64_t cancelled = 0;
  int64_t finished = 0;
  while (cancelled < 10'000 && !HasFailure()) {
    const load::Plan plan{.clients = 6, .warmup = 0, .duration = 500, .count = 2000};
    const load::Summary summary = load::Summarize(plan, *runner.Run(plan), workloads);
    EXPECT_THAT(summary.errors, ::testing::IsEmpty());
    cancelled += summary.all.count(load::Outcome::kCancelled);
    finished += summary.all.count(load::Outcome::kOk);
  }
  // Some jobs outran their cancellation, so the moments cover a job's whole life.
  EXPECT_GT(finished, 100);
}

// Only the rule is tested: nothing listens on these addresses.
TEST(SettingsTest, AnAddressBeyondLoopbackNeedsProtectionOrConsent) {
  for (const char* host : {"127.0.0.1", "127.9.0.1", "localhost", "[::1]"}) {
    EXPECT_TRUE(CheckSettings({.listen = {host, 1}}).ok()) << host;
  }
  for (const char* host : {"0.0.0.0", "[::]", "192.0.2.1", "127.0.0.1.example"}) {
    Settings settings{.listen = {host, 1}};
    EXPECT_THAT(CheckSettings(settings).message(), HasSubstr("--allow-plaintext"));
    Settings consenting = settings;
    consenting.allow_plaintext = true;
    EXPECT_THAT(CheckSettings(consenting).message(), HasSubstr("--allow-unauthenticated"));
    consenting.allow_unauthenticated = true;
    EXPECT_TRUE(CheckSettings(consenting).ok());
    settings.tls_cert = settings.tls_key = "file";
    EXPECT_THAT(CheckSettings(settings).message(), HasSubstr("--token-file"));
    settings.token_file = "file";
    EXPECT_TRUE(CheckSettings(settings).ok());
  }
}

}  // namespace
}  // namespace stillvox::testing
