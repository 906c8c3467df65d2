// The UNet a layer at a time, on any device and at any width.
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kernels/torch/attention.h"
#include "server/models/layers/bricks.h"
#include "server/models/unet/unet.h"

namespace stillvox {
namespace {

class LayeredUNet {
 public:
  LayeredUNet(Weights& weights, const UNetSpec& spec);

  at::Tensor Run(const at::Tensor& features, const at::Tensor& conditions,
                 std::span<const uint8_t> bricks) const;

 private:
  struct Attention {
    at::Tensor operator()(const at::Tensor& x, const at::Tensor& mask) const;

    int64_t heads;
    int64_t window;
    Norm norm;
    Linear qkv;
    at::Tensor bias;
    Linear out;
  };

  struct Block {
    Block(Weights& weights, const std::string& name, const UNetSpec& spec, const UNetLevel& level);
    at::Tensor operator()(const at::Tensor& x, const at::Tensor& embedding,
                          const at::Tensor& mask) const;

    Norm norm1;
    Convolution conv1;
    Linear modulation;
    Norm norm2;
    Convolution conv2;
    std::optional<Attention> attention;
  };

  // Every level but the last has a way to the next and back.
  struct Level {
    std::vector<Block> encoder;
    std::optional<Convolution> down;
    std::optional<Linear> up;
    std::vector<Block> decoder;
  };

  at::Tensor RunLevel(size_t index, at::Tensor x, const at::Tensor& embedding,
                      const at::Tensor& bricks) const;

  Linear embed_;
  Convolution stem_;
  std::vector<Level> levels_;
  Norm head_norm_;
  Convolution head_;
};

LayeredUNet::Block::Block(Weights& weights, const std::string& name, const UNetSpec& spec,
                          const UNetLevel& level)
    : norm1(weights, name + ".norm1", level.channels, spec.groups, /*silu=*/true),
      conv1(weights, name + ".conv1", {level.channels, level.channels}, weights.compute_type()),
      modulation(weights, name + ".modulation", spec.embedding, 2 * level.channels, at::kFloat),
      norm2(weights, name + ".norm2", level.channels, spec.groups, /*silu=*/true),
      conv2(weights, name + ".conv2", {level.channels, level.channels}, weights.compute_type()) {
  if (level.heads == 0) return;
  const std::string prefix = name + ".attention";
  const int64_t channels = level.channels;
  const int64_t offsets = 2 * spec.window - 1;
  attention = Attention{
      .heads = level.heads,
      .window = spec.window,
      .norm = Norm(weights, prefix + ".norm", channels, spec.groups, /*silu=*/false),
      .qkv = Linear(weights, prefix + ".qkv", channels, 3 * channels, weights.compute_type()),
      .bias = weights.Take(prefix + ".bias", {level.heads, offsets, offsets, offsets}),
      .out = Linear(weights, prefix + ".out", channels, channels, weights.compute_type())};
}

at::Tensor LayeredUNet::Attention::operator()(const at::Tensor& x, const at::Tensor& mask) const {
  // From (n, z, y, x, 3, heads, d) to three views of (n, heads, z, y, x, d).
  const at::Tensor packed = qkv(norm(x, {}, mask).movedim(1, -1))
                                .unflatten(-1, {3, heads, -1})
                                .permute({4, 0, 5, 1, 2, 3, 6});
  const at::Tensor mixed =
      ops::NeighborhoodAttention3d(packed[0], packed[1], packed[2], window, bias, "cut", 1, mask);
  return out(mixed.movedim(1, -2).flatten(-2)).movedim(-1, 1);
}

at::Tensor LayeredUNet::Block::operator()(const at::Tensor& x, const at::Tensor& embedding,
                                          const at::Tensor& mask) const {
  at::Tensor y = conv1(norm1(x, {}, mask));
  y = norm2(y, modulation(embedding), mask);
  y = conv2(y).add_(x);
  if (attention) y.add_((*attention)(y, mask));
  return y;
}

LayeredUNet::LayeredUNet(Weights& weights, const UNetSpec& spec)
    : embed_(weights, "unet.embed", UNet::kConditions, spec.embedding, at::kFloat),
      stem_(weights, "unet.stem", {UNet::kFeatures, spec.levels[0].channels},
            weights.compute_type()),
      head_norm_(weights, "unet.head_norm", spec.levels[0].channels, spec.groups, /*silu=*/true),
      head_(weights, "unet.head", {spec.levels[0].channels, 1}, weights.compute_type()) {
  for (size_t index = 0; index < spec.levels.size(); ++index) {
    const std::string name = "unet.levels." + std::to_string(index);
    const UNetLevel& shape = spec.levels[index];
    const auto read_blocks = [&](const std::string& prefix, std::vector<Block>& blocks) {
      for (int64_t i = 0; i < shape.blocks; ++i) {
        blocks.emplace_back(weights, prefix + std::to_string(i), spec, shape);
      }
    };
    Level& level = levels_.emplace_back();
    read_blocks(name + ".encoder.", level.encoder);
    if (index + 1 == spec.levels.size()) break;
    const int64_t coarse = spec.levels[index + 1].channels;
    level.down = Convolution(weights, name + ".down",
                             {.in = shape.channels, .out = coarse, .kernel = 2, .stride = 2},
                             weights.compute_type());
    level.up = Linear(weights, name + ".up", coarse, 8 * shape.channels, weights.compute_type());
    read_blocks(name + ".decoder.", level.decoder);
  }
}

at::Tensor LayeredUNet::RunLevel(size_t index, at::Tensor x, const at::Tensor& embedding,
                                 const at::Tensor& bricks) const {
  const Level& level = levels_[index];
  const at::Tensor mask = VoxelMask(bricks, index, x.sizes().slice(2));
  for (const Block& block : level.encoder) x = block(x, embedding, mask);
  if (!level.down) return x;
  {
    // Each coarse voxel gives the channels of its 2x2x2 fine ones, which are added to the skip.
    const at::Tensor cells =
        (*level.up)(RunLevel(index + 1, (*level.down)(x), embedding, bricks).movedim(1, -1));
    const at::IntArrayRef size = cells.sizes();
    x.movedim(1, -1)
        .view({size[0], size[1], 2, size[2], 2, size[3], 2, -1})
        .add_(cells.unflatten(-1, {2, 2, 2, -1}).permute({0, 1, 4, 2, 5, 3, 6, 7}));
  }
  for (const Block& block : level.decoder) x = block(x, embedding, mask);
  return x;
}

at::Tensor LayeredUNet::Run(const at::Tensor& features, const at::Tensor& conditions,
                            std::span<const uint8_t> bricks) const {
  // A ReLU is exact. SiLU on the CPU rounds the last elements of a batch in another way.
  const at::Tensor embedding = embed_(conditions).relu_();
  const at::Tensor grid = UploadBricks(bricks, features);
  const at::Tensor x = RunLevel(0, stem_(features), embedding, grid);
  return head_(head_norm_(x, {}, VoxelMask(grid, 0, x.sizes().slice(2)))).contiguous();
}

}  // namespace

UNet UNet::Layered(Weights& weights, const UNetSpec& spec) {
  return UNet(std::bind_front(&LayeredUNet::Run, std::make_shared<LayeredUNet>(weights, spec)));
}

}  // namespace stillvox
