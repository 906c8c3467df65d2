// The C++ client's stripes and shared memory, against the real server.
#include <gmock/gmock.h>
#include <sys/resource.h>

#include <cstring>
#include <numeric>
#include <random>

#include "stillvox/client.h"
#include "tests/support/test_server.h"

namespace stillvox::testing {
namespace {

using Code = absl::StatusCode;

// The model adds 1.
class TransportTest : public ::testing::Test {
 protected:
  Settings WithSocket() const {
    Settings settings = TestSettings();
    settings.shared_memory = socket_;
    return settings;
  }

  void TearDown() override { EXPECT_TRUE(server_.BecomesIdle()); }

  static void ExpectShifted(std::span<const float> result, std::span<const float> image) {
    EXPECT_TRUE(std::ranges::equal(result, image, {}, {}, [](float v) { return v + 1; }));
  }

  const TempFolder folder_;
  const std::string socket_ = folder_.path() / "socket";
  TestServer server_{{.tiling = {4, 4, 1 << 20}, .shift = 1}, WithSocket()};
  const client::Client shared_ = *client::Client::Create({.addresses = {"shm:" + socket_}});
};

TEST_F(TransportTest, ALargeJobIsStripedAndReportsAllOfItsBytes) {
  std::vector<float> image(131 * 129 * 127);
  std::iota(image.begin(), image.end(), 0);
  const std::vector<uint8_t> mask(image.size(), 1);
  const client::Job job{.image = client::View(image, {131, 129, 127}), .mask = mask};
  for (const int stripes : {1, 3}) {
    const auto client =
        *client::Client::Create({.addresses = {server_.address()}, .stripes = stripes});
    client::Progress last;
    const auto on_progress = [&, caller = std::this_thread::get_id()](const client::Progress& p) {
      EXPECT_EQ(std::this_thread::get_id(), caller);
      last = p;
    };
    // A stripe that is still connecting can miss a job.
    int connections = 0;
    for (int round = 0; round < 50 && connections != stripes; ++round) {
      const auto result = client.Denoise(job, {.on_progress = on_progress});
      ASSERT_TRUE(result.ok()) << result.status();
      ExpectShifted(result->outputs[0].As<float>(), image);
      EXPECT_EQ(result->attempts, 1);
      EXPECT_EQ(last.Fraction(), 1);
      connections = result->connections;
    }
    EXPECT_EQ(connections, stripes);
  }
}

TEST(PackedJobTest, MovesOnlyTheMarkedVoxelsAndGetsTheBitsOfAWholeJob) {
  using Type = client::VoxelType;
  const TestServer server({.tiling = {4, 4, 1 << 20}, .shift = 1, .takes_mask = true});
  const auto striped = *client::Client::Create({.addresses = {server.address()}});
  const auto single = *client::Client::Create({.addresses = {server.address()}, .stripes = 1});
  struct Case {
    Type type;
    std::vector<client::OutputRequest> outputs;
    bool packed = true;
    uint32_t longest_run = 200;
  };
  const Case cases[] = {{Type::kFloat32, {}},
                        {Type::kFloat32, {{"mask", Type::kUint16}, {"denoised"}, {"sigma"}}},
                        {Type::kInt16, {}},
                        {Type::kUint16, {}},
                        {Type::kFloat16, {{"denoised", Type::kFloat16}}},
                        {Type::kComplex64, {}},
                        {Type::kFloat32, {{"denoised"}, {"residual"}}, false},
                        {Type::kFloat32, {{"denoised", Type::kInt16}}, false},
                        {Type::kFloat32, {}, false, 4}};
  std::mt19937 random(1);
  for (const auto& [type, outputs, packed, longest_run] : cases) {
    const client::Shape shape{67, 65, 67, 1, 32 / client::SizeOf(type)};
    // It marks an eighth of the image, which is just over one chunk.
    std::vector<uint8_t> mask;
    for (uint8_t value = 0; mask.size() < shape.x * shape.y * shape.z / 4; value ^= 5) {
      mask.insert(mask.end(), 1 + random() % longest_run, value);
    }
    mask.resize(shape.x * shape.y * shape.z);
    // As floats of either width these are small, or now and then NaN or infinite.
    std::vector<uint16_t> pattern(10'007);
    for (uint16_t& word : pattern)
      word = random() % 64 == 0 ? 0xff80 + random() % 2 : random() & 0x9fff;
    const size_t count = *client::ByteCount(shape, type) / 2;
    std::vector<uint16_t> words;
    while (words.size() < count) words.insert(words.end(), pattern.begin(), pattern.end());
    words.resize(count);
    const client::Job job{
        .image = {shape, type, std::as_bytes(std::span(words))}, .mask = mask, .outputs = outputs};

    client::Progress last;
    const auto result = striped.Denoise(job, {.on_progress = [&](const auto& p) { last = p; }});
    const auto expected = single.Denoise(job);
    ASSERT_TRUE(result.ok() && expected.ok()) << result.status() << expected.status();
    EXPECT_EQ(result->attempts, 1);
    EXPECT_EQ(last.Fraction(), 1);
    EXPECT_EQ(last.bytes_sent < 0.6 * job.image.bytes.size(), packed);
    size_t output_bytes = 0;
    for (size_t i = 0; i < expected->outputs.size(); ++i) {
      const std::span<const std::byte> bytes = expected->outputs[i].bytes;
      ASSERT_EQ(result->outputs[i].bytes.size(), bytes.size());
      EXPECT_EQ(std::memcmp(result->outputs[i].bytes.data(), bytes.data(), bytes.size()), 0) << i;
      output_bytes += bytes.size();
    }
    EXPECT_EQ(last.bytes_received < 0.6 * output_bytes, packed);
    EXPECT_EQ(result->non_finite_voxels, expected->non_finite_voxels);
    EXPECT_EQ(result->non_finite_voxels == 0, type == Type::kInt16 || type == Type::kUint16);
  }
  EXPECT_TRUE(server.BecomesIdle());
}

TEST_F(TransportTest, ArraysMayLieInSharedBuffersOrAnywhere) {
  constexpr size_t kVoxels = 70 * 71 * 72;
  const client::SharedBuffer buffer = *client::SharedBuffer::Create((2 * kVoxels + 3) * 4);
  std::vector<float> plain(2 * kVoxels + 3);
  for (const std::span<float> from : {buffer.As<float>(), std::span(plain)}) {
    const std::span<float> image = from.subspan(1, kVoxels);
    std::iota(image.begin(), image.end(), 0);
    for (const std::span<float> to : {buffer.As<float>(), std::span(plain)}) {
      const std::span<float> out = to.subspan(kVoxels + 2, kVoxels);
      std::ranges::fill(out, 0);
      const auto result = shared_.Denoise(
          {.image = client::View(image, {70, 71, 72}),
           .outputs = {{.destination = std::as_writable_bytes(out)}, {"residual"}}});
      ASSERT_TRUE(result.ok()) << result.status();
      ExpectShifted(out, image);
      EXPECT_EQ(std::ranges::count(result->outputs[1].As<float>(), -1.0F), kVoxels);
      EXPECT_EQ(to[kVoxels + 1], 0);
      EXPECT_EQ(to.back(), 0);
    }
  }
}

TEST_F(TransportTest, TheSocketAnswersQuestionsAndTellsErrors) {
  EXPECT_EQ(shared_.ListModels()->at(0).name, "default");
  EXPECT_TRUE(shared_.CheckHealth()[0].status.ok());
  const std::vector<float> image(8);
  EXPECT_EQ(
      shared_.Denoise({.image = client::View(image, {2, 2, 2}), .model = "no"}).status().code(),
      Code::kNotFound);
  server_.server().Drain();
  EXPECT_EQ(shared_.CheckHealth()[0].status.code(), Code::kUnavailable);
  EXPECT_FALSE(client::Client::Create({.addresses = {"shm:" + std::string(200, 'x')}}).ok());
  EXPECT_FALSE(client::SharedBuffer::Create(size_t{1} << 60).ok());
}

TEST_F(TransportTest, ACancelledOrLateJobInSharedMemoryWritesNoMore) {
  const std::vector<float> image(64, 5);
  const client::SharedBuffer out = *client::SharedBuffer::Create(sizeof(float) * image.size());
  const client::Job job{.image = client::View(image, {4, 4, 4}),
                        .outputs = {{.destination = out.bytes()}}};
  server_.runtime().Hold();
  client::Call call = shared_.DenoiseAsync(job);
  server_.runtime().AwaitHeld();
  call.Cancel();
  EXPECT_EQ(call.Wait().status().code(), Code::kCancelled);
  EXPECT_EQ(shared_.Denoise(job, {.timeout = absl::Milliseconds(50)}).status().code(),
            Code::kDeadlineExceeded);
  server_.runtime().Release();
  ASSERT_TRUE(server_.BecomesIdle());
  EXPECT_THAT(out.As<float>(), ::testing::Each(0));
}

TEST_F(TransportTest, MoreResultsThanDescriptorsCanBeKept) {
  rlimit before = {};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit few{128, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &few);
  std::vector<absl::StatusOr<client::Result>> results;
  for (int i = 0; i < 200; ++i) {
    const std::vector<float> image(8, i);
    results.push_back(shared_.Denoise({.image = client::View(image, {2, 2, 2})}));
  }
  setrlimit(RLIMIT_NOFILE, &before);
  for (int i = 0; i < 200; ++i) {
    ASSERT_TRUE(results[i].ok()) << results[i].status();
    EXPECT_THAT(results[i]->outputs[0].As<float>(), ::testing::Each(i + 1));
  }
}

}  // namespace
}  // namespace stillvox::testing
