// The queue's steps on the CPU, and on a GPU if there is one. The two must give the same bits.
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/volume/host_copy.h"
#include "kernels/volume/queue.h"

#ifdef STILLVOX_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace stillvox::kernels::volume {
namespace {

using ::testing::ElementsAre;
using Bytes = std::vector<std::byte>;

constexpr VoxelType kTypes[] = {VoxelType::kInt16, VoxelType::kUint16, VoxelType::kFloat16,
                                VoxelType::kFloat32, VoxelType::kComplex64};

Box Line(size_t length) { return {{}, {static_cast<int64_t>(length), 1, 1}}; }

class Device {
 public:
  // Its queue is null if it does not exist.
  explicit Device(bool cuda) : cuda_(cuda) {
    if (!cuda) queue = NewCpuQueue();
#ifdef STILLVOX_WITH_CUDA
    if (int count = 0; cuda && cudaGetDeviceCount(&count) == cudaSuccess && count > 0) {
      queue = NewCudaQueue(0, nullptr);
    }
#endif
  }

  template <typename T>
  T* Put(const std::vector<T>& values) {
    void* data = blocks_.emplace_back(Allocate(values.size() * sizeof(T))).get();
    queue->Copy(data, Line(values.size()), values.data(), Line(values.size()), sizeof(T));
    EXPECT_EQ(queue->Wait().error, "");
    return static_cast<T*>(data);
  }

  template <typename T>
  std::vector<T> Get(const void* data, size_t count) {
    std::vector<T> values(count);
    queue->Copy(values.data(), Line(count), data, Line(count), sizeof(T));
    outcome = queue->Wait();
    EXPECT_EQ(outcome.error, "");
    return values;
  }

  template <typename T>
  Voxels Input(VoxelType type, const std::vector<T>& values, const Box& box) {
    return {reinterpret_cast<const std::byte*>(Put(values)), type, box};
  }

  template <typename T>
  std::vector<T> Make(Finish finish) {
    const size_t bytes = finish.box.voxels() * VoxelBytes(finish.type);
    finish.output = Put(Bytes(bytes, std::byte{0x55}));
    queue->Run(finish);
    return Get<T>(finish.output, bytes / sizeof(T));
  }

  std::unique_ptr<Queue> queue;
  Outcome outcome;

 private:
  std::shared_ptr<void> Allocate(size_t bytes) const {
#ifdef STILLVOX_WITH_CUDA
    if (void* data = nullptr; cuda_ && cudaMalloc(&data, bytes) == cudaSuccess) {
      return {data, cudaFree};
    }
#endif
    EXPECT_FALSE(cuda_);
    return std::make_shared<std::byte[]>(bytes);
  }

  bool cuda_;
  std::vector<std::shared_ptr<void>> blocks_;
};

class QueueTest : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (device_.queue == nullptr) GTEST_SKIP() << "no GPU";
  }

  // Finishes a line whose input is zero.
  Finish LineOf(const std::vector<float>& values, VoxelType type) {
    const Box box = Line(values.size());
    return {.box = box,
            .type = type,
            .values = device_.Put(values),
            .values_box = box,
            .input = device_.Input(VoxelType::kFloat32, std::vector<float>(values.size()), box)};
  }

  Device device_{GetParam()};
};

INSTANTIATE_TEST_SUITE_P(On, QueueTest, ::testing::Bool(),
                         [](const auto& info) { return info.param ? "cuda" : "cpu"; });

TEST_P(QueueTest, ScalesOrFillsItsBoxAndNoMore) {
  float* values = device_.Put(std::vector<float>{0, 3, 3e38F, 5, NAN, 7});
  device_.queue->Run(Scale{Line(3), values, 2.5F});
  device_.queue->Run(Scale{.box = Line(1), .values = values + 4, .factor = 9, .fill = true});
  EXPECT_EQ(device_.Get<float>(values, 6),
            (std::vector<float>{0, 7.5F, std::numeric_limits<float>::max(), 5, 9, 7}));
}

TEST_P(QueueTest, CopiesWhatTwoBoxesShareWhetherOrNotPagesAreLocked) {
  const Box host{{}, {6, 5, 4}};
  std::vector<int16_t> volume(host.voxels());
  std::iota(volume.begin(), volume.end(), 1);
  std::mt19937 random(1);
  std::shared_ptr<void> lock;
  for (int trial = 0; trial < 400; ++trial) {
    if (trial == 200) {
      lock = device_.queue->PageLock(std::as_writable_bytes(std::span(volume)));
      EXPECT_EQ(lock != nullptr, GetParam());
    }
    Box box = host;
    for (const auto axis : kAxes) {
      if (random() % 2) continue;
      box.origin.*axis = static_cast<int64_t>(random() % 8) - 2;
      box.extent.*axis = 1 + random() % 7;
    }
    int16_t* there = device_.Put(std::vector<int16_t>(box.voxels(), -1));
    device_.queue->Copy(there, box, volume.data(), host, 2);
    std::vector<int16_t> back(volume.size()), expected(volume.size());
    device_.queue->Copy(back.data(), host, there, box, 2);
    const Box both = Intersection(box, host);
    ASSERT_EQ(std::ranges::count(device_.Get<int16_t>(there, box.voxels()), -1),
              box.voxels() - both.voxels());
    for (int64_t i = 0; i < host.voxels(); ++i) {
      if (Intersection(box, {{i % 6, i / 6 % 5, i / 30}, {1, 1, 1}}).voxels()) expected[i] = i + 1;
    }
    ASSERT_EQ(back, expected) << trial;
  }
}

TEST_P(QueueTest, CopiesKeepTheirOrderThroughMoreThanABounceBuffer) {
  const Box host{{}, {301, 203, 170}};
  const Box inner{{1, 2, 3}, {299, 200, 160}};
  const Box outer{{0, 1, 2}, {301, 202, 165}};
  std::vector<int32_t> volume(host.voxels()), middle(volume.size()), back(volume.size());
  std::iota(volume.begin(), volume.end(), 1);
  int32_t* first = device_.Put(std::vector<int32_t>(inner.voxels()));
  int32_t* second = device_.Put(std::vector<int32_t>(outer.voxels(), -1));
  Queue& queue = *device_.queue;
  queue.Copy(first, inner, volume.data(), host, 4);
  queue.Copy(middle.data(), host, first, inner, 4);
  queue.Copy(second, outer, middle.data(), host, 4);
  queue.Copy(back.data(), host, second, outer, 4);
  ASSERT_EQ(queue.Wait().error, "");
  for (int64_t i = 0; i < host.voxels(); ++i) {
    const Box voxel{{i % 301, i / 301 % 203, i / 301 / 203}, {1, 1, 1}};
    if (Intersection(inner, voxel).voxels() == 0) volume[i] = 0;
  }
  EXPECT_TRUE(back == volume);
}

TEST(PiecesTest, AreSmallEnoughAndHoldEachVoxelOnce) {
  std::mt19937 random(3);
  const auto up_to = [&](int most) { return static_cast<int64_t>(1 + random() % most); };
  for (int trial = 0; trial < 500; ++trial) {
    const Box box{{up_to(5), up_to(5), up_to(5)}, {up_to(9), up_to(9), up_to(9)}};
    const int64_t most = up_to(trial % 2 == 0 ? 12 : 800);
    const std::vector<int> ones(most, 1);
    std::vector<int> marks(box.voxels());
    int64_t voxels = 0;
    ForEachPiece(box, most, [&](const Box& piece) {
      ASSERT_LE(piece.voxels(), most);
      CopyOnHost(marks.data(), box, ones.data(), piece, sizeof(int));
      voxels += piece.voxels();
    });
    ASSERT_EQ(voxels, box.voxels()) << trial;
    ASSERT_EQ(std::ranges::count(marks, 1), voxels) << trial;
  }
}

TEST_P(QueueTest, EveryHalfSurvivesTheRoundTrip) {
  std::vector<uint16_t> halves(0x7c01);
  std::iota(halves.begin(), halves.end(), 0);
  const Box box = Line(halves.size());
  float* cut = device_.Put(std::vector<float>(halves.size()));
  device_.queue->Run(Cut{device_.Input(VoxelType::kFloat16, halves, box), 0, box, cut});
  const std::vector<float> values = device_.Get<float>(cut, halves.size());
  EXPECT_EQ(values[0x3c00], 1);
  EXPECT_EQ(values.back(), INFINITY);
  EXPECT_EQ(device_.Make<uint16_t>(LineOf(values, VoxelType::kFloat16)), halves);
}

TEST_P(QueueTest, CutsOnePartOfABox) {
  std::vector<float> parts(2 * 24);
  std::iota(parts.begin(), parts.end(), 0);
  const Voxels input = device_.Input(VoxelType::kComplex64, parts, {{10, 10, 10}, {4, 3, 2}});
  float* cut = device_.Put(std::vector<float>(4));
  device_.queue->Run(Cut{input, 1, {{11, 12, 10}, {2, 1, 2}}, cut});
  EXPECT_THAT(device_.Get<float>(cut, 4), ElementsAre(19, 21, 43, 45));
}

TEST_P(QueueTest, IntegersAreRoundedToEvenAndClampedAndNanIsReported) {
  EXPECT_THAT(device_.Make<int16_t>(LineOf({-9e9, -1.5, 2.5, 4e4}, VoxelType::kInt16)),
              ElementsAre(-32768, -2, 2, 32767));
  EXPECT_TRUE(device_.outcome.finite);
  EXPECT_THAT(device_.Make<uint16_t>(LineOf({-1, 4e4, NAN, INFINITY}, VoxelType::kUint16)),
              ElementsAre(0, 40000, 0, 65535));
  EXPECT_FALSE(device_.outcome.finite);
  EXPECT_TRUE(device_.queue->Wait().finite);
}

TEST_P(QueueTest, AHoleIsFilledFromItsRimAndZeroDeepInside) {
  const std::vector<float> line = {2, NAN, 4, INFINITY, NAN, NAN, NAN, NAN, NAN, -INFINITY, 8};
  for (const Extent& extent : {Extent{11, 1, 1}, Extent{1, 11, 1}, Extent{1, 1, 11}}) {
    float* values = device_.Put(line);
    device_.queue->FillHoles(extent, values, device_.Put(line));
    EXPECT_THAT(device_.Get<float>(values, 11), ElementsAre(2, 3, 4, 4, 4, 4, 0, 8, 8, 8, 8));
  }
}

TEST_P(QueueTest, AHoleIsNotFilledFromWhatIsExcluded) {
  const std::vector<float> line = {100, NAN, 4, 6};
  const Box box{{1, 0, 0}, {4, 1, 1}};
  float* values = device_.Put(line);
  device_.queue->Run(
      Exclude{box, values, device_.Put(std::vector<uint8_t>{1, 0, 1, 1, 9}), Line(5)});
  device_.queue->FillHoles(box.extent, values, device_.Put(line));
  EXPECT_THAT(device_.Get<float>(values, 4), ElementsAre(4, 4, 4, 6));
}

TEST_P(QueueTest, OneTileFadesSmoothlyIntoTheNextAlongEachAxis) {
  for (const auto axis : kAxes) {
    Finish finish = LineOf({0, 0, 0, 0, 256, 256, 256, 256}, VoxelType::kFloat32);
    finish.box = {{7, 8, 9}, {1, 1, 1}};
    finish.box.extent.*axis = 4;
    finish.tiles.*axis = 2;
    finish.values_box = finish.input.box = finish.box;
    EXPECT_THAT(device_.Make<float>(finish), ElementsAre(11, 81, 175, 245));
  }
}

TEST_P(QueueTest, OutsideTheMaskNoValueIsReadAndEveryBitStays) {
  std::vector<uint16_t> bits(1 << 16);
  std::iota(bits.begin(), bits.end(), 0);
  for (const VoxelType type : kTypes) {
    const Box box = Line(2 * bits.size() / VoxelBytes(type));
    EXPECT_EQ(device_.Make<uint16_t>({.box = box,
                                      .type = type,
                                      .input = device_.Input(type, bits, box),
                                      .mask = device_.Put(std::vector<uint8_t>(box.voxels()))}),
              bits);
  }
}

std::vector<Bytes> RandomFinishes(Device& device) {
  std::mt19937 random(2);
  std::vector<Bytes> results;
  for (int trial = 0; trial < 200; ++trial) {
    const Box tile{{5, 6, 7}, {37, 9, 11}};
    Finish finish{.kind = static_cast<OutputKind>(trial % 5), .box = {{6, 6, 9}, {33, 8, 8}}};
    for (const auto axis : kAxes) finish.tiles.*axis = 1 + random() % 2;
    finish.values_box = tile;
    finish.part_stride = 8 * tile.voxels();
    finish.strength = trial % 3 == 0 ? 1 : 0.3F;
    std::vector<float> values(16 * tile.voxels());
    for (float& value : values) value = static_cast<float>(random() % 2'000'001) / 777 - 1000;
    std::vector<uint8_t> mask(tile.voxels());
    for (uint8_t& mark : mask) mark = random() % 4;
    // Without this bit no exponent is that of a NaN, whose payload may differ.
    std::vector<uint16_t> input(4 * tile.voxels());
    for (uint16_t& word : input) word = random() & ~0x2000;
    finish.input = device.Input(kTypes[trial / 5 % 5], input, tile);
    finish.values = device.Put(values);
    finish.mask = device.Put(mask);
    const bool complex = Parts(finish.input.type) == 2 && trial % 5 < 2;
    finish.type = complex ? VoxelType::kComplex64 : kTypes[random() % 4];
    results.push_back(device.Make<std::byte>(finish));
  }
  return results;
}

TEST(TwinsTest, FinishGivesTheSameBits) {
  Device cpu(false), gpu(true);
  if (gpu.queue == nullptr) GTEST_SKIP() << "no GPU";
  EXPECT_TRUE(RandomFinishes(cpu) == RandomFinishes(gpu));
}

}  // namespace
}  // namespace stillvox::kernels::volume
