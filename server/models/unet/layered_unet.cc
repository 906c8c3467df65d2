// The UNet a layer at a time, on any device and at any width.
#include <functional>
#include <map>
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

using Op = UNetLayer::Op;

class LayeredUNet {
 public:
  LayeredUNet(Weights& weights, const UNetSpec& spec);

  UNet::Result Run(const at::Tensor& features, const at::Tensor& conditions,
                   std::span<const uint8_t> bricks, const at::Tensor& complex_features) const;

 private:
  // A layer's weights. It has one of the last three.
  struct Parameters {
    std::optional<Norm> norm;
    std::optional<Linear> modulation;
    std::optional<Convolution> convolution;
    std::optional<Linear> linear;
    at::Tensor attention_bias;
  };

  at::Tensor Apply(size_t index, at::Tensor x, const at::Tensor& onto, const at::Tensor& embedding,
                   const at::Tensor& mask) const;

  const UNetSpec spec_;
  const std::vector<UNetLayer> layers_;
  const Linear embed_;
  std::vector<Parameters> parameters_;
};

LayeredUNet::LayeredUNet(Weights& weights, const UNetSpec& spec)
    : spec_(spec),
      layers_(ListLayers(spec)),
      embed_(weights, spec.prefix + "embed", spec.conditions, spec.embedding, at::kFloat) {
  const at::ScalarType type = weights.compute_type();
  const int64_t offsets = 2 * spec.window - 1;
  std::map<std::string, Norm> norms;
  for (const UNetLayer& layer : layers_) {
    Parameters& own = parameters_.emplace_back();
    if (!layer.norm.empty()) {
      const bool silu = layer.op == Op::kConv3;
      own.norm = norms.try_emplace(layer.norm, weights, layer.norm, layer.in, spec.groups, silu)
                     .first->second;
    }
    if (!layer.modulation.empty()) {
      own.modulation = Linear(weights, layer.modulation, spec.embedding, 2 * layer.in, at::kFloat);
    }
    switch (layer.op) {
      case Op::kConv3:
        own.convolution = Convolution(weights, layer.name, {layer.in, layer.out}, type);
        break;
      case Op::kDown:
        own.convolution =
            Convolution(weights, layer.name,
                        {.in = layer.in, .out = layer.out, .kernel = 2, .stride = 2}, type);
        break;
      case Op::kConv1:
        own.linear = Linear(weights, layer.name, layer.in, layer.out, type);
        break;
      case Op::kUp:
        own.linear = Linear(weights, layer.name, layer.in, 8 * layer.out, type);
        break;
      case Op::kAttention:
        own.attention_bias =
            weights.Take(layer.name + ".bias", {layer.heads, offsets, offsets, offsets});
        break;
    }
  }
}

at::Tensor LayeredUNet::Apply(size_t index, at::Tensor x, const at::Tensor& onto,
                              const at::Tensor& embedding, const at::Tensor& mask) const {
  const UNetLayer& layer = layers_[index];
  const Parameters& own = parameters_[index];
  if (own.norm)
    x = (*own.norm)(x, own.modulation ? (*own.modulation)(embedding) : at::Tensor(), mask);
  if (own.convolution) {
    x = (*own.convolution)(x);
    return layer.adds ? x.add_(onto) : x;
  }
  x = x.movedim(1, -1);
  if (!own.linear) {
    // From (n, z, y, x, 3, heads, d) to three views of (n, heads, z, y, x, d).
    x = x.unflatten(-1, {3, layer.heads, -1}).permute({4, 0, 5, 1, 2, 3, 6});
    x = ops::NeighborhoodAttention3d(x[0], x[1], x[2], spec_.window, own.attention_bias, "cut", 1,
                                     mask);
    return x.movedim(1, -2).flatten(-2).movedim(-1, 1);
  }
  x = (*own.linear)(x);
  if (layer.op == Op::kConv1) return layer.adds ? onto.add_(x.movedim(-1, 1)) : x.movedim(-1, 1);
  // Each coarse voxel gives the channels of its 2x2x2 fine ones, which are added to the skip.
  const at::IntArrayRef size = x.sizes();
  onto.movedim(1, -1)
      .view({size[0], size[1], 2, size[2], 2, size[3], 2, -1})
      .add_(x.unflatten(-1, {2, 2, 2, -1}).permute({0, 1, 4, 2, 5, 3, 6, 7}));
  return onto;
}

UNet::Result LayeredUNet::Run(const at::Tensor& features, const at::Tensor& conditions,
                              std::span<const uint8_t> bricks,
                              const at::Tensor& complex_features) const {
  // A ReLU is exact. SiLU on the CPU rounds the last elements of a batch in another way.
  const at::Tensor embedding = embed_(conditions).relu_();
  const at::Tensor grid = UploadBricks(bricks, features);
  std::vector<at::Tensor> masks(spec_.levels.size());
  for (int level = 0; level < std::ssize(masks); ++level) {
    masks[level] = VoxelMask(
        grid, level,
        {features.size(2) >> level, features.size(3) >> level, features.size(4) >> level});
  }

  std::vector<at::Tensor> slots(kLevelSlots + spec_.levels.size());
  slots[kFeaturesSlot] = features;
  slots[kComplexFeaturesSlot] = complex_features;
  RunLayers(layers_, complex_features.defined(), slots,
            [&](size_t index, at::Tensor x, const at::Tensor& onto) {
              return Apply(index, std::move(x), onto, embedding, masks[layers_[index].level]);
            });
  const auto result = [&](int slot) {
    const at::Tensor& y = slots[slot];
    return y.defined() ? y.contiguous(at::MemoryFormat::ChannelsLast3d) : y;
  };
  return {result(kHeadSlot), {result(kComplexHeadSlots), result(kComplexHeadSlots + 1)}};
}

}  // namespace

UNet UNet::Layered(Weights& weights, const UNetSpec& spec) {
  return {spec, std::bind_front(&LayeredUNet::Run, std::make_shared<LayeredUNet>(weights, spec))};
}

}  // namespace stillvox
