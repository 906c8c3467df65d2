// The fused UNet against the layered one, which tests/models compares with the trained network.
#include "server/models/unet/unet.h"

#include <ATen/Context.h>
#include <ATen/ScalarOps.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn.h>
#include <c10/core/InferenceMode.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#include "kernels/common/hopper.h"
#include "server/models/layers/bricks.h"

namespace stillvox {
namespace {

std::string ReadModelFile(const char* name) {
  const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  std::ifstream file(folder / "../share/stillvox/models/default" / name, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

class UNetTest : public testing::TestWithParam<at::DeviceType> {
 protected:
  void SetUp() override {
    if (GetParam() == at::kCUDA && !kernels::UseHopper()) GTEST_SKIP() << "no Hopper GPU";
    at::manual_seed(0);
    const int64_t more = GetParam() == at::kCUDA ? 32 : 0;
    features_ = at::randn({3, 12 + more, 20 + more, 8 + more, UNet::kFeatures})
                    .to(at::kHalf)
                    .movedim(-1, 1);
    conditions_ = at::randn({3, UNet::kConditions}) / 2;
    const auto count = [&](int axis) { return (features_.size(axis) + kBrick - 1) / kBrick; };
    bricks_ = at::rand({3, count(2), count(3), count(4)}) < 0.6;
  }

  UNet Load(UNet (*form)(Weights&, const UNetSpec&), at::Device device) const {
    Weights weights(*ParseSafetensors(bytes_), device);
    return form(weights, spec_);
  }

  // On the CPU, with zeros in dead bricks.
  at::Tensor Run(const UNet& unet, at::Device device, bool masked, int64_t first = 0,
                 int64_t items = 3) const {
    const at::Tensor bricks =
        bricks_.narrow(0, first, items).logical_or(at::scalar_to_tensor(!masked));
    const at::Tensor dead = ~VoxelMask(bricks, 0, features_.sizes().slice(2)).unsqueeze(1);
    const at::Tensor features = features_.narrow(0, first, items).masked_fill(dead, 0);
    const std::span bytes(static_cast<const uint8_t*>(bricks.const_data_ptr()),
                          masked ? bricks.numel() : 0);
    return unet(features.to(device, device.is_cpu() ? at::kFloat : at::kHalf)
                    .contiguous(at::MemoryFormat::ChannelsLast3d),
                conditions_.narrow(0, first, items).to(device), bytes)
        .to(at::kCPU, at::kFloat)
        .masked_fill(dead, 0);
  }

  const c10::InferenceMode inference_;
  const std::string bytes_ = ReadModelFile("weights.safetensors");
  const UNetSpec spec_ = ParseManifest(ReadModelFile("manifest.json"))->unet;
  at::Tensor features_;
  at::Tensor conditions_;
  at::Tensor bricks_;
};

TEST_P(UNetTest, FusedAgreesWithFloat32) {
  ASSERT_TRUE(UNet::CanFuse(spec_));
  const UNet fused = Load(UNet::Fused, GetParam());
  const UNet layered = Load(UNet::Layered, at::kCPU);
  for (const bool masked : {false, true}) {
    const at::Tensor wanted = Run(layered, at::kCPU, masked);
    const at::Tensor error = Run(fused, GetParam(), masked) - wanted;
    EXPECT_LT((error.norm() / wanted.norm()).item<float>(), 3e-3) << masked;
    EXPECT_LT((error.abs().max() / wanted.abs().max()).item<float>(), 1e-2) << masked;
  }
}

TEST_P(UNetTest, FusedBitsDoNotDependOnTheBatch) {
  const UNet fused = Load(UNet::Fused, GetParam());
  for (const bool masked : {false, true}) {
    EXPECT_TRUE(
        Run(fused, GetParam(), masked).narrow(0, 1, 1).equal(Run(fused, GetParam(), masked, 1, 1)))
        << masked;
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, UNetTest, testing::Values(at::kCPU, at::kCUDA));

TEST(UNetFormTest, OtherWidthsAreNotFused) {
  const UNetSpec spec = {.levels = {{32, 1, 0}, {64, 1, 2}}, .groups = 8};
  EXPECT_TRUE(UNet::CanFuse(spec));
  EXPECT_FALSE(UNet::CanFuse({.levels = spec.levels, .groups = 16}));
  EXPECT_FALSE(UNet::CanFuse({.levels = {{32, 1, 1}}, .groups = 8}));
  EXPECT_FALSE(UNet::CanFuse({.levels = {{32, 1, 0}, {48, 1, 0}}, .groups = 8}));
  EXPECT_FALSE(
      UNet::CanFuse({.levels = {{32, 1, 0}, {64, 1, 0}, {128, 1, 0}, {128, 1, 0}}, .groups = 8}));
}

}  // namespace
}  // namespace stillvox
