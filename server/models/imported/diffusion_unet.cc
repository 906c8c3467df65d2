#include "server/models/imported/diffusion_unet.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>

#include <cmath>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kernels/torch/attention.h"
#include "kernels/torch/group_norm.h"
#include "server/models/layers/layers.h"

// Activations here are (1, z, y, x, c), and contiguous. No pass is spent on adding a bias: what a
// layer's result still lacks is its offset, a float32 (c) that is worked out at load and that the
// next norm adds as it reads.
namespace stillvox::imported {
namespace {

// What every layer is built from.
struct Source {
  Weights& weights;
  const DiffusionUNetSpec& spec;
  at::ScalarType type;
};

enum class Resample { kKeep, kHalve, kDouble };

at::Tensor Resampled(const at::Tensor& x, Resample how) {
  if (how == Resample::kKeep) return x;
  const at::IntArrayRef n = x.sizes();
  if (how == Resample::kHalve) {
    return x.view({1, n[1] / 2, 2, n[2] / 2, 2, n[3] / 2, 2, n[4]}).mean({2, 4, 6});
  }
  return x.view({1, n[1], 1, n[2], 1, n[3], 1, n[4]})
      .expand({1, n[1], 2, n[2], 2, n[3], 2, n[4]})
      .contiguous()
      .view({1, 2 * n[1], 2 * n[2], 2 * n[3], n[4]});
}

// Joins the channels. torch copies an element at a time, so wider elements are twice as fast.
at::Tensor Joined(const at::Tensor& a, const at::Tensor& b) {
  if (a.size(-1) % 8 != 0 || b.size(-1) % 8 != 0) return at::cat({a, b}, -1);
  const auto wide = [](const at::Tensor& x) {
    return x.view({-1, x.size(-1)}).view(at::kComplexDouble);
  };
  return at::cat({wide(a), wide(b)}, -1).view(a.scalar_type()).unflatten(0, a.sizes().slice(0, 4));
}

// Resamples and convolves. The bias is left to the caller.
class ResamplingConvolution {
 public:
  ResamplingConvolution(const Source& from, const std::string& name, int64_t in, int64_t out,
                        Resample how = Resample::kKeep) {
    if (how == Resample::kDouble) {
      convolve_ = DoublingConvolution(from.weights, name, in, out, from.type);
    } else {
      const int64_t stride = how == Resample::kHalve ? 2 : 1;
      convolve_ = Convolution(from.weights, name, {in, out, 3, stride}, from.type);
    }
    bias_ = from.weights.Take(name + ".bias", out);
  }

  at::Tensor operator()(const at::Tensor& x) const {
    return convolve_(x.movedim(-1, 1)).movedim(1, -1).contiguous();
  }
  const at::Tensor& bias() const { return bias_; }

 private:
  std::function<at::Tensor(const at::Tensor&)> convolve_;
  at::Tensor bias_;
};

// A linear layer whose matrix product also adds to its destination.
struct Projection {
  Projection(const Source& from, const std::string& name, int64_t in, int64_t out)
      : weight(from.weights.Take(name + ".weight", {out, in}, from.type)),
        bias(from.weights.Take(name + ".bias", out)) {}

  void AddTo(const at::Tensor& sum, const at::Tensor& x) const {
    sum.view({-1, weight.size(0)}).addmm_(x.reshape({-1, weight.size(1)}), weight.t());
  }

  at::Tensor weight;
  at::Tensor bias;
};

struct GroupNorm {
  GroupNorm(const Source& from, const std::string& name, int64_t channels, bool silu)
      : groups(from.spec.groups),
        epsilon(from.spec.epsilon),
        silu(silu),
        weight(from.weights.Take(name + ".weight", channels)),
        bias(from.weights.Take(name + ".bias", channels)) {}

  // `pre` has c values and is added before the norm. `scale` and `shift` are (1, c) or undefined.
  at::Tensor operator()(const at::Tensor& x, const at::Tensor& pre, const at::Tensor& scale = {},
                        const at::Tensor& shift = {}) const {
    const auto results = ops::GroupNormSilu(x.movedim(-1, 1), groups, weight, bias, scale, shift,
                                            epsilon, silu, pre.view({1, -1}), {});
    return std::get<0>(results).movedim(1, -1).contiguous();
  }

  int64_t groups;
  double epsilon;
  bool silu;
  at::Tensor weight;
  at::Tensor bias;
};

class Attention {
 public:
  Attention(const Source& from, const std::string& name, const DiffusionLevel& level,
            at::Tensor in_offset)
      : in_offset_(std::move(in_offset)),
        heads_(level.heads),
        window_(level.window),
        edge_(from.spec.shift_windows ? "shift" : "cut"),
        norm_(from, name + ".norm", level.channels, /*silu=*/false),
        qkv_(from.weights, name + ".qkv", level.channels, 3 * level.channels, from.type),
        out_(from, name + ".out", level.channels, level.channels) {
    if (window_ == 0) return;
    if (const int64_t side = 2 * window_ - 1;
        from.spec.bias == DiffusionUNetSpec::Bias::kRelative) {
      bias_ = from.weights.Take(name + ".bias", {heads_, side, side, side});
    } else if (from.spec.bias == DiffusionUNetSpec::Bias::kSlot) {
      bias_ = from.weights.Take(name + ".bias", {heads_, window_ * window_ * window_});
    }
  }

  at::Tensor offset() const { return in_offset_ + out_.bias; }

  void AddTo(const at::Tensor& x) const {
    // From (1, z, y, x, 3, heads, d) to three views of (1, heads, z, y, x, d).
    at::Tensor qkv =
        qkv_(norm_(x, in_offset_)).unflatten(-1, {3, heads_, -1}).permute({4, 0, 5, 1, 2, 3, 6});
    at::Tensor mixed;
    if (window_ > 0) {
      mixed = ops::NeighborhoodAttention3d(qkv[0], qkv[1], qkv[2], window_, bias_, edge_, 1, {});
    } else {
      qkv = qkv.flatten(3, 5);
      mixed = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2]);
    }
    out_.AddTo(x, mixed.movedim(1, -2));
  }

 private:
  at::Tensor in_offset_;
  int64_t heads_;
  int64_t window_;
  const char* edge_;
  GroupNorm norm_;
  Linear qkv_;
  Projection out_;
  ops::OptionalTensor bias_;
};

// A residual block to the level's channels, then the level's attention if it has heads.
class Block {
 public:
  Block(const Source& from, const std::string& name, const at::Tensor& in_offset,
        const DiffusionLevel& level, Resample resample = Resample::kKeep)
      : resample_(resample),
        scale_shift_(from.spec.scale_shift),
        in_offset_(in_offset),
        norm1_(from, name + ".norm1", in_offset.numel(), /*silu=*/true),
        conv1_(from, name + ".conv1", in_offset.numel(), level.channels,
               resample == Resample::kDouble ? resample : Resample::kKeep),
        modulation_(from.weights, name + ".modulation", from.spec.embedding,
                    (scale_shift_ ? 2 : 1) * level.channels, at::kFloat),
        norm2_(from, name + ".norm2", level.channels, /*silu=*/true),
        conv2_(from, name + ".conv2", level.channels, level.channels) {
    if (in_offset.numel() == level.channels) {
      offset_ = conv2_.bias() + in_offset;
    } else {
      const Projection& skip =
          skip_.emplace(from, name + ".skip", in_offset.numel(), level.channels);
      offset_ = conv2_.bias() + skip.bias + (skip.weight * in_offset).sum(1);
    }
    if (level.heads > 0) {
      offset_ = attention_.emplace(from, name + ".attention", level, offset_).offset();
    }
  }

  const at::Tensor& offset() const { return offset_; }

  at::Tensor operator()(const at::Tensor& x, const at::Tensor& embedding) const {
    at::Tensor y = norm1_(x, in_offset_);
    // A block halves by averaging, where a lone convolution would by its stride.
    y = conv1_(resample_ == Resample::kHalve ? Resampled(y, resample_) : y);
    const at::Tensor modulation = modulation_(embedding);
    if (scale_shift_) {
      const std::vector<at::Tensor> halves = modulation.chunk(2, 1);
      y = norm2_(y, conv1_.bias(), halves[0], halves[1]);
    } else {
      y = norm2_(y, conv1_.bias() + modulation);
    }
    y = conv2_(y);
    if (skip_) {
      skip_->AddTo(y, x);
    } else {
      y.add_(Resampled(x, resample_));
    }
    if (attention_) attention_->AddTo(y);
    return y;
  }

 private:
  Resample resample_;
  bool scale_shift_;
  at::Tensor in_offset_;
  GroupNorm norm1_;
  ResamplingConvolution conv1_;
  Linear modulation_;
  GroupNorm norm2_;
  ResamplingConvolution conv2_;
  std::optional<Projection> skip_;
  std::optional<Attention> attention_;
  at::Tensor offset_;
};

// The way to the next level or back, at the same number of channels.
class Resampler {
 public:
  Resampler(const Source& from, const std::string& name, const at::Tensor& in_offset,
            Resample how) {
    const int64_t channels = in_offset.numel();
    if (from.spec.resampling_blocks) {
      block_.emplace(from, name, in_offset, DiffusionLevel{.channels = channels}, how);
    } else {
      convolution_.emplace(from, name, channels, channels, how);
      in_offset_ = in_offset.to(from.type);
    }
  }

  const at::Tensor& offset() const { return block_ ? block_->offset() : convolution_->bias(); }

  at::Tensor operator()(const at::Tensor& x, const at::Tensor& embedding) const {
    // No norm comes first here, and the zeros outside the volume must get no offset.
    return block_ ? (*block_)(x, embedding) : (*convolution_)(x + in_offset_);
  }

 private:
  std::optional<Block> block_;
  std::optional<ResamplingConvolution> convolution_;
  at::Tensor in_offset_;
};

class DiffusionUNet {
 public:
  DiffusionUNet(const Source& from, const Signature& signature, at::Device device)
      : type_(from.type),
        width_(from.spec.levels[0].channels),
        frequencies_((at::arange(width_ / 2, at::kFloat) * -std::log(1e4))
                         .div_(width_ / 2)
                         .exp_()
                         .to(device)),
        embed1_(from.weights, "embed1", width_ / 2 * 2, from.spec.embedding, at::kFloat),
        embed2_(from.weights, "embed2", from.spec.embedding, from.spec.embedding, at::kFloat),
        stem_(from, "stem", signature.input_channels, width_),
        head_norm_(from, "head_norm", width_, /*silu=*/true),
        head_(from, "head", width_, signature.output_channels()),
        levels_(from.spec.levels.size()) {
    const auto name = [](size_t level, const std::string& part) {
      return "levels." + std::to_string(level) + "." + part;
    };
    at::Tensor offset = stem_.bias();
    std::vector<at::Tensor> skips = {offset};
    for (size_t i = 0; i < levels_.size(); ++i) {
      const DiffusionLevel& level = from.spec.levels[i];
      for (int64_t j = 0; j < level.blocks; ++j) {
        const std::string block = name(i, "encoder." + std::to_string(j));
        offset = levels_[i].encoder.emplace_back(from, block, offset, level).offset();
        skips.push_back(offset);
      }
      if (i + 1 == levels_.size()) break;
      offset = levels_[i].down.emplace(from, name(i, "down"), offset, Resample::kHalve).offset();
      skips.push_back(offset);
    }
    const DiffusionLevel plain = {.channels = offset.numel()};
    offset = middle_.emplace_back(from, "middle.0", offset, from.spec.middle).offset();
    offset = middle_.emplace_back(from, "middle.1", offset, plain).offset();
    for (size_t i = levels_.size(); i-- > 0;) {
      const DiffusionLevel& level = from.spec.levels[i];
      for (int64_t j = 0; j <= level.blocks; ++j) {
        const std::string block = name(i, "decoder." + std::to_string(j));
        offset = at::cat({offset, skips.back()});
        skips.pop_back();
        offset = levels_[i].decoder.emplace_back(from, block, offset, level).offset();
      }
      if (i == 0) break;
      offset = levels_[i].up.emplace(from, name(i, "up"), offset, Resample::kDouble).offset();
    }
    // The copy to the host waits for all of the above, which other streams are going to read.
    head_offset_ = offset.cpu().to(device);
  }

  at::Tensor operator()(const at::Tensor& image, const at::Tensor& timestep) const {
    const at::Tensor angles = timestep.unsqueeze(1) * frequencies_;
    const at::Tensor waves = at::cat({angles.cos(), angles.sin()}, 1);
    const at::Tensor embedding = at::silu(embed2_(at::silu(embed1_(waves))));

    at::Tensor x = stem_(image.to(type_).movedim(1, -1).contiguous());
    std::vector<at::Tensor> skips = {x};
    for (const Level& level : levels_) {
      for (const Block& block : level.encoder) x = skips.emplace_back(block(x, embedding));
      if (level.down) x = skips.emplace_back((*level.down)(x, embedding));
    }
    for (const Block& block : middle_) x = block(x, embedding);
    for (auto level = levels_.rbegin(); level != levels_.rend(); ++level) {
      for (const Block& block : level->decoder) {
        x = Joined(x, skips.back());
        skips.pop_back();
        x = block(x, embedding);
      }
      if (level->up) x = (*level->up)(x, embedding);
    }
    return head_(head_norm_(x, head_offset_)).add_(head_.bias()).movedim(-1, 1);
  }

 private:
  struct Level {
    std::vector<Block> encoder;
    std::optional<Resampler> down;
    std::vector<Block> decoder;
    std::optional<Resampler> up;
  };

  at::ScalarType type_;
  int64_t width_;
  at::Tensor frequencies_;
  Linear embed1_;
  Linear embed2_;
  ResamplingConvolution stem_;
  at::Tensor head_offset_;
  GroupNorm head_norm_;
  ResamplingConvolution head_;
  std::vector<Level> levels_;
  std::vector<Block> middle_;
};

}  // namespace

Network NewDiffusionUNet(const DiffusionUNetSpec& spec, const ModelSource& model) {
  Weights weights(model.tensors, model.device);
  const Source source{weights, spec, spec.float32 ? at::kFloat : weights.compute_type()};
  const auto unet =
      std::make_shared<const DiffusionUNet>(source, model.info.signature, model.device);
  weights.CheckAllTaken();
  return [unet](const std::vector<at::Tensor>& inputs) {
    return std::vector{(*unet)(inputs[0], inputs[1])};
  };
}

}  // namespace stillvox::imported
