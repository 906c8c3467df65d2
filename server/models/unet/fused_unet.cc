// The UNet on the fused convolutions. No norm, SiLU, bias or addition is a pass of its own: a
// block is two launches, its attention three more, and each launch takes the whole batch.
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/attention/attention.h"
#include "kernels/convolution/conditioning.h"
#include "kernels/convolution/layout.h"
#include "kernels/torch/convolution.h"
#include "kernels/torch/tensor_view.h"
#include "server/models/layers/bricks.h"
#include "server/models/unet/unet.h"

namespace stillvox {
namespace {

using Kind = kernels::ConvolutionKind;

constexpr std::array<int, 3> kWidths = {32, 64, 128};
constexpr int kFinestShift = 3;
static_assert(1 << kFinestShift == kBrick);

// A convolution, and the norm before it if it has one.
struct Layer {
  kernels::ConvolutionShape shape;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor norm_weight;
  at::Tensor norm_bias;
  // Where its scale and shift start among an item's.
  std::optional<int64_t> modulation;
};

struct Attention {
  int64_t heads;
  Layer qkv;
  at::Tensor bias;
  Layer out;
};

struct Block {
  Layer first;
  Layer second;
  std::optional<Attention> attention;
};

// Every level but the last has a way to the next and back.
struct Level {
  std::vector<Block> encoder;
  Layer down;
  Layer up;
  std::vector<Block> decoder;
};

struct Parameters {
  UNetSpec spec;
  // In the form of Conditioning::Layer. The second has every block's outputs side by side.
  at::Tensor embed;
  at::Tensor modulate;
  Layer stem;
  std::vector<Level> levels;
  Layer head;
  // The Moments that one item needs in all layers together, at most.
  int64_t moments = 0;
};

class Reader {
 public:
  Reader(Weights& weights, const UNetSpec& spec) : weights_(weights), read_{.spec = spec} {}

  Parameters Read() && {
    const UNetSpec& spec = read_.spec;
    read_.embed = ReadLinear("unet.embed", UNet::kConditions, spec.embedding);
    read_.stem = ReadLayer("unet.stem", {Kind::kCube, UNet::kFeatures, kWidths[0]});
    for (size_t index = 0; index < spec.levels.size(); ++index) {
      const std::string name = "unet.levels." + std::to_string(index);
      const int width = kWidths.at(index);
      Level& level = read_.levels.emplace_back();
      level.encoder = ReadBlocks(name + ".encoder.", spec.levels[index]);
      if (index + 1 == spec.levels.size()) break;
      level.down = ReadLayer(name + ".down", {Kind::kDown, width, 2 * width});
      level.up = ReadLayer(name + ".up", {Kind::kUp, 2 * width, width});
      level.decoder = ReadBlocks(name + ".decoder.", spec.levels[index]);
    }
    read_.head = ReadLayer("unet.head", {Kind::kCube, kWidths[0], 1}, "unet.head_norm");
    read_.modulate = at::cat(modulations_, 1);
    return std::move(read_);
  }

 private:
  at::Tensor ReadLinear(const std::string& name, int64_t in, int64_t out) {
    return at::cat({weights_.Take(name + ".weight", {out, in}).t(),
                    weights_.Take(name + ".bias", {out}).unsqueeze(0)})
        .contiguous();
  }

  Layer ReadLayer(const std::string& name, kernels::ConvolutionShape shape,
                  const std::string& norm = "") {
    const int64_t rows = kernels::convolution::RowsOf(shape);
    const at::Tensor weight =
        weights_.Take(name + ".weight", {rows, kernels::convolution::ColumnsOf(shape)}, at::kHalf);
    Layer layer = {shape, ops::PackConvolutionWeight(shape, weight)};
    if (shape.kind == Kind::kPoint || shape.kind == Kind::kUp) {
      layer.bias = weights_.Take(name + ".bias", rows);
    }
    if (!norm.empty()) {
      layer.norm_weight = weights_.Take(norm + ".weight", shape.in);
      layer.norm_bias = weights_.Take(norm + ".bias", shape.in);
    }
    read_.moments += shape.out / 4;
    return layer;
  }

  std::vector<Block> ReadBlocks(const std::string& prefix, const UNetLevel& level) {
    const auto width = static_cast<int>(level.channels);
    std::vector<Block> blocks(level.blocks);
    for (int index = 0; Block& block : blocks) {
      const std::string name = prefix + std::to_string(index++);
      block.first = ReadLayer(name + ".conv1", {Kind::kCube, width, width}, name + ".norm1");
      block.second = ReadLayer(name + ".conv2", {Kind::kCube, width, width}, name + ".norm2");
      block.second.modulation = modulation_count_;
      modulations_.push_back(
          ReadLinear(name + ".modulation", read_.spec.embedding, 2 * level.channels));
      modulation_count_ += 2 * level.channels;
      if (level.heads == 0) continue;
      const std::string inner = name + ".attention";
      const int64_t offsets = 2 * read_.spec.window - 1;
      block.attention = {
          .heads = level.heads,
          .qkv = ReadLayer(inner + ".qkv", {Kind::kPoint, width, 3 * width}, inner + ".norm"),
          .bias = weights_.Take(inner + ".bias", {level.heads, offsets, offsets, offsets}),
          .out = ReadLayer(inner + ".out", {Kind::kPoint, width, width})};
    }
    return blocks;
  }

  Weights& weights_;
  Parameters read_;
  std::vector<at::Tensor> modulations_;
  int64_t modulation_count_ = 0;
};

// One batch on its way through the network.
class Pass {
 public:
  Pass(const Parameters& parameters, const at::Tensor& features, std::span<const uint8_t> bricks)
      : parameters_(parameters),
        features_(features.movedim(1, -1).to(at::kHalf).contiguous()),
        items_(static_cast<int>(features.size(0))),
        executor_(ops::ExecutorOf(features)),
        moments_(at::zeros(items_ * parameters.moments * int64_t{sizeof(kernels::Moments)},
                           features.options().dtype(at::kByte))),
        next_moments_(static_cast<kernels::Moments*>(moments_.mutable_data_ptr())) {
    const at::Tensor uploaded = UploadBricks(bricks, features);
    for (int level = 0; level < std::ssize(parameters.levels); ++level) {
      Grid& grid = grids_.emplace_back();
      for (int a = 0; a < 3; ++a) grid.extent[a] = static_cast<int>(features.size(2 + a) >> level);
      if (bricks.empty()) continue;
      grid.mask = ops::MakeConvolutionMask(bricks.data(), kFinestShift - level, items_, grid.extent,
                                           features.device());
      if (parameters.spec.levels[level].heads == 0) continue;
      grid.voxels = VoxelMask(uploaded, level, {grid.extent[0], grid.extent[1], grid.extent[2]});
    }
  }

  at::Tensor Run(const at::Tensor& conditions) {
    Condition(conditions.contiguous());
    const Activation x = RunLevel(0, Apply(parameters_.stem, 0, {features_}));
    return Apply(parameters_.head, 0, x).values.squeeze(-1).unsqueeze(1);
  }

 private:
  struct Grid {
    std::array<int, 3> extent;
    ops::ConvolutionMask mask;
    at::Tensor voxels;
  };

  // (n, z, y, x, channels).
  struct Activation {
    at::Tensor values;
    const kernels::Moments* moments = nullptr;
  };

  void Condition(const at::Tensor& conditions) {
    const auto layer = [](const at::Tensor& values) {
      return kernels::Conditioning::Layer{values.const_data_ptr<float>(),
                                          static_cast<int>(values.size(0) - 1),
                                          static_cast<int>(values.size(1))};
    };
    modulation_ = conditions.new_empty({items_, parameters_.modulate.size(1)});
    ops::ThrowIfFailed(kernels::Condition(
        {layer(parameters_.embed), layer(parameters_.modulate), items_,
         conditions.const_data_ptr<float>(), modulation_.mutable_data_ptr<float>()},
        executor_));
  }

  // `level` is the coarser of the layer's two. The result is added to `onto`, if that is defined.
  Activation Apply(const Layer& layer, size_t level, const Activation& x,
                   const at::Tensor& onto = {}) {
    const Grid& grid = grids_[level];
    const auto [depth, height, width] = grid.extent;
    const at::Tensor y = onto.defined()
                             ? onto
                             : features_.new_empty({items_, depth, height, width, layer.shape.out});
    kernels::ConvolutionProblem problem = {
        .shape = layer.shape,
        .items = items_,
        .extent = grid.extent,
        .mask = grid.mask.view,
        .x = x.values.const_data_ptr(),
        .weight = layer.weight.const_data_ptr(),
        .bias = layer.bias.defined() ? layer.bias.const_data_ptr<float>() : nullptr,
        .residual = onto.defined() ? onto.const_data_ptr() : nullptr,
        .y = y.mutable_data_ptr()};
    if (layer.norm_weight.defined()) {
      problem.norm = {.moments = x.moments,
                      .groups = static_cast<int>(parameters_.spec.groups),
                      .weight = layer.norm_weight.const_data_ptr<float>(),
                      .bias = layer.norm_bias.const_data_ptr<float>()};
    }
    if (layer.modulation) {
      problem.norm.modulation = modulation_.const_data_ptr<float>() + *layer.modulation;
      problem.norm.modulation_stride = modulation_.size(1);
    }
    if (std::ranges::count(kWidths, layer.shape.out) > 0) {
      problem.moments = next_moments_;
      next_moments_ += int64_t{items_} * layer.shape.out / 4;
    }
    ops::ThrowIfFailed(kernels::Convolve(problem, executor_));
    return {y, problem.moments};
  }

  at::Tensor Attend(const Attention& attention, size_t level, const Activation& x) {
    const at::Tensor qkv = Apply(attention.qkv, level, x).values;
    at::Tensor mixed = x.values.new_empty(x.values.sizes());
    const int64_t width = mixed.size(-1);
    const int64_t head_size = width / attention.heads;
    const auto heads_of = [&]<typename Void>(Void* start, const at::Tensor& tensor) {
      return kernels::HeadArray<Void*>{start,
                                       tensor.stride(0),
                                       head_size,
                                       {tensor.stride(1), tensor.stride(2), tensor.stride(3)}};
    };
    const auto part = [&](int64_t index) {
      return heads_of(static_cast<const void*>(qkv.const_data_ptr<at::Half>() + index * width),
                      qkv);
    };
    const int64_t window = parameters_.spec.window;
    const at::Tensor& live = grids_[level].voxels;
    ops::ThrowIfFailed(kernels::AttentionForward(
        {.type = kernels::DataType::kFloat16,
         .batch = items_,
         .heads = attention.heads,
         .extent = {mixed.size(1), mixed.size(2), mixed.size(3)},
         .head_size = head_size,
         .window = {window, window, window},
         .edge = kernels::AttentionEdge::kCut,
         .bias = kernels::AttentionBias::kRelative},
        {.q = part(0),
         .k = part(1),
         .v = part(2),
         .bias = attention.bias.const_data_ptr(),
         .key_mask = live.defined() ? static_cast<const uint8_t*>(live.const_data_ptr()) : nullptr,
         .skip_dead_queries = live.defined()},
        {.out = heads_of(mixed.mutable_data_ptr(), mixed)}, executor_));
    return mixed;
  }

  Activation RunBlocks(const std::vector<Block>& blocks, size_t level, Activation x) {
    for (const Block& block : blocks) {
      x = Apply(block.second, level, Apply(block.first, level, x), x.values);
      if (!block.attention) continue;
      x = Apply(block.attention->out, level, {Attend(*block.attention, level, x)}, x.values);
    }
    return x;
  }

  Activation RunLevel(size_t index, Activation x) {
    const Level& level = parameters_.levels[index];
    x = RunBlocks(level.encoder, index, std::move(x));
    if (index + 1 == parameters_.levels.size()) return x;
    x = Apply(level.up, index + 1, RunLevel(index + 1, Apply(level.down, index + 1, x)), x.values);
    return RunBlocks(level.decoder, index, std::move(x));
  }

  const Parameters& parameters_;
  const at::Tensor features_;
  const int items_;
  const kernels::Executor executor_;
  const at::Tensor moments_;
  kernels::Moments* next_moments_;
  std::vector<Grid> grids_;
  at::Tensor modulation_;
};

}  // namespace

bool UNet::CanFuse(const UNetSpec& spec) {
  return spec.levels.size() <= kWidths.size() && spec.levels[0].heads == 0 &&
         kWidths[0] / 4 % spec.groups == 0 &&
         std::ranges::equal(spec.levels, std::span(kWidths).first(spec.levels.size()), {},
                            &UNetLevel::channels);
}

UNet UNet::Fused(Weights& weights, const UNetSpec& spec) {
  return UNet([parameters = Reader(weights, spec).Read()](const at::Tensor& features,
                                                          const at::Tensor& conditions,
                                                          std::span<const uint8_t> bricks) {
    return Pass(parameters, features, bricks).Run(conditions);
  });
}

}  // namespace stillvox
