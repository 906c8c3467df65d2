#include "server/models/layers/layers.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/conv_transpose3d.h>
#include <ATen/ops/cudnn_convolution.h>
#include <ATen/ops/cudnn_convolution_transpose.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mkldnn_convolution.h>
#include <ATen/ops/stack.h>

#include <array>
#include <cstring>
#include <vector>

#include "kernels/torch/group_norm.h"

namespace stillvox {
namespace {

template <typename Function>
at::Tensor ItemByItem(const at::Tensor& x, const Function& function) {
  if (x.size(0) == 1) return function(x);
  std::vector<at::Tensor> results = x.split(1);
  for (at::Tensor& item : results) {
    // Alignment also steers a library's choice, and a fresh tensor has at least this much.
    const uintptr_t alignment = x.is_cpu() ? 64 : 256;
    if (reinterpret_cast<uintptr_t>(item.const_data_ptr()) % alignment != 0) item = item.clone();
    item = function(item);
  }
  return at::cat(results);
}

// cuDNN computes a few input channels at a hundredth of its rate, so their windows become the rows
// of a matrix product. Unused taps make a row 3x4x4 voxels, which is whole vectors of 16 bytes.
constexpr int64_t kMostUnfoldedChannels = 2;

at::Tensor ConvolveUnfolded(const at::Tensor& item, const at::Tensor& weight) {
  const at::Tensor padded = at::constant_pad_nd(item, {1, 2, 1, 2, 1, 1});
  const at::Tensor windows = padded.unfold(2, 3, 1).unfold(3, 4, 1).unfold(4, 4, 1).movedim(1, -1);
  const at::Tensor rows = at::constant_pad_nd(weight, {0, 1, 0, 1}).movedim(1, -1).flatten(1);
  return at::linear(windows.flatten(4), rows).movedim(-1, 1);
}

}  // namespace

at::Tensor Weights::Take(const std::string& name, at::IntArrayRef shape, at::ScalarType type) {
  const auto entry = tensors_.extract(name);
  TORCH_CHECK_VALUE(!entry.empty(), "tensor ", name, " is missing");
  const StoredTensor& stored = entry.mapped();
  TORCH_CHECK_VALUE(shape.equals(stored.shape), "tensor ", name, " is ",
                    at::IntArrayRef(stored.shape), ", but the manifest needs ", shape);
  using Type = StoredTensor::Type;
  at::Tensor tensor = at::empty(shape, stored.type == Type::kFloat16    ? at::kHalf
                                       : stored.type == Type::kBFloat16 ? at::kBFloat16
                                                                        : at::kFloat);
  std::memcpy(tensor.mutable_data_ptr(), stored.bytes.data(), stored.bytes.size());
  tensor = tensor.to(type);
  TORCH_CHECK_VALUE(tensor.isfinite().all().item<bool>(), "tensor ", name,
                    " has a value that is not finite as ", type);
  return tensor.to(device_);
}

void Weights::CheckAllTaken() const {
  TORCH_CHECK_VALUE(tensors_.empty(), "tensor ", tensors_.begin()->first,
                    " has no place in the manifest's network");
}

Convolution::Convolution(Weights& weights, const std::string& name, Shape shape,
                         at::ScalarType type)
    : shape_(shape),
      weight_(weights
                  .Take(name + ".weight",
                        {shape.out, shape.kernel * shape.kernel * shape.kernel * shape.in}, type)
                  .view({shape.out, shape.kernel, shape.kernel, shape.kernel, shape.in})
                  .movedim(-1, 1)) {
  if (weight_.is_cpu() && shape.kernel == 3 && shape.stride == 1 &&
      kernels::WinogradConvolution::Suits(shape.in, shape.out)) {
    winograd_ = std::make_shared<kernels::WinogradConvolution>(weight_.const_data_ptr<float>(),
                                                               shape.in, shape.out);
  }
}

at::Tensor Convolution::operator()(const at::Tensor& x) const {
  const std::vector<int64_t> padding(3, (shape_.kernel - shape_.stride + 1) / 2);
  const std::vector<int64_t> stride(3, shape_.stride);
  const std::array<int64_t, 3> dilation = {1, 1, 1};
  return ItemByItem(x, [&](const at::Tensor& item) {
    if (winograd_) {
      const at::Tensor packed = item.movedim(1, -1).contiguous();
      const at::IntArrayRef n = packed.sizes();
      const at::Tensor y = at::empty({1, n[1], n[2], n[3], shape_.out}, item.options());
      winograd_->Run(packed.const_data_ptr<float>(), n[1], n[2], n[3], y.mutable_data_ptr<float>());
      return y.movedim(-1, 1);
    }
    if (shape_.in <= kMostUnfoldedChannels && shape_.kernel == 3 && shape_.stride == 1) {
      return ConvolveUnfolded(item, weight_);
    }
    // Named directly: at::conv3d sends some CPU shapes through a buffer 27 times the input.
    if (item.is_cpu())
      return at::mkldnn_convolution(item, weight_, {}, padding, stride, dilation, 1);
    return at::cudnn_convolution(item, weight_, padding, stride, dilation, 1, /*benchmark=*/false,
                                 /*deterministic=*/true, /*allow_tf32=*/true);
  });
}

DoublingConvolution::DoublingConvolution(Weights& weights, const std::string& name, int64_t in,
                                         int64_t out, at::ScalarType type) {
  at::Tensor weight = weights.Take(name + ".weight", {out, 27 * in}).view({out, 3, 3, 3, in});
  // Along each axis a coarse voxel reaches its own two fine ones with two taps each, and the one
  // before and the one after with one.
  for (const int64_t axis : {1, 2, 3}) {
    const std::vector<at::Tensor> taps = weight.unbind(axis);
    weight = at::stack({taps[2], taps[1] + taps[2], taps[0] + taps[1], taps[0]}, axis);
  }
  weight_ = weight.to(type).transpose(0, 4).contiguous().movedim(-1, 1);
}

at::Tensor DoublingConvolution::operator()(const at::Tensor& x) const {
  return ItemByItem(x, [&](const at::Tensor& item) {
    if (item.is_cpu()) return at::conv_transpose3d(item, weight_, {}, /*stride=*/2, /*padding=*/1);
    return at::cudnn_convolution_transpose(item, weight_, /*padding=*/{1, 1, 1},
                                           /*output_padding=*/{0, 0, 0}, /*stride=*/{2, 2, 2},
                                           /*dilation=*/{1, 1, 1}, 1, /*benchmark=*/false,
                                           /*deterministic=*/true, /*allow_tf32=*/true);
  });
}

Linear::Linear(Weights& weights, const std::string& name, int64_t in, int64_t out,
               at::ScalarType type)
    : weight_(weights.Take(name + ".weight", {out, in}, type)),
      bias_(weights.Take(name + ".bias", {out}, type)) {}

at::Tensor Linear::operator()(const at::Tensor& x) const {
  return ItemByItem(x.contiguous(),
                    [&](const at::Tensor& item) { return at::linear(item, weight_, bias_); });
}

Norm::Norm(Weights& weights, const std::string& name, int64_t channels, int64_t groups, bool silu)
    : groups_(groups),
      silu_(silu),
      weight_(weights.Take(name + ".weight", channels)),
      bias_(weights.Take(name + ".bias", channels)) {}

at::Tensor Norm::operator()(const at::Tensor& x, const at::Tensor& modulation,
                            const at::Tensor& mask) const {
  const auto halves = modulation.defined() ? modulation.chunk(2, 1) : std::vector<at::Tensor>(2);
  return std::get<0>(
      ops::GroupNormSilu(x, groups_, weight_, bias_, halves[0], halves[1], 1e-5, silu_, {}, mask));
}

}  // namespace stillvox
