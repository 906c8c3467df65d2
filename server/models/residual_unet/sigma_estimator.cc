#include "server/models/residual_unet/sigma_estimator.h"

#include <ATen/ops/from_blob.h>

#include <string>
#include <vector>

namespace stillvox::residual_unet {

SigmaEstimator::SigmaEstimator(Weights& weights, const SigmaEstimatorSpec& spec)
    : shape_{static_cast<int>(spec.filters), static_cast<int>(spec.channels),
             static_cast<int>(spec.smoothing)} {
  at::Device device = at::kCPU;
  std::vector<at::Tensor> on_host;
  const auto take = [&](const std::string& name, at::IntArrayRef shape,
                        at::ScalarType type = at::kFloat) {
    const at::Tensor tensor = weights.Take("sigma_estimator." + name, shape, type);
    device = tensor.device();
    return on_host.emplace_back(tensor.to(at::kCPU, at::kFloat)).const_data_ptr<float>();
  };
  const int64_t channels = spec.channels;
  const kernels::EstimatorWeights stored = {
      .filters = take("filters.weight", {spec.filters, 64}),
      .mix = take("mix.weight", {channels, spec.filters + 3}),
      .mix_bias = take("mix.bias", channels),
      .convolutions = {take("conv1.weight", {channels, 27 * channels}, weights.compute_type()),
                       take("conv2.weight", {channels, 27 * channels}, weights.compute_type())},
      .head = take("head.weight", {2, channels}),
      .head_bias = take("head.bias", 2)};
  std::vector<std::byte> bytes = kernels::PackEstimator(shape_, stored, {.cuda = device.is_cuda()});
  packed_ = at::from_blob(bytes.data(), std::ssize(bytes), at::kByte)
                .to(device, at::kByte, /*non_blocking=*/false, /*copy=*/true);
}

}  // namespace stillvox::residual_unet
