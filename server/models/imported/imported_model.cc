#include "server/models/imported/imported_model.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "server/models/imported/diffusion_unet.h"
#include "server/models/imported/program.h"

namespace stillvox::imported {
namespace {

using Condition = Convention::Condition;
using Prediction = Convention::Prediction;

// Keeps the logarithm finite where a sigma map is zero.
constexpr double kLeastSigma = 1e-6;

at::Tensor View(std::span<const float> values, const Extent& extent, at::Device device) {
  const int64_t channels = std::ssize(values) / extent.voxels();
  return at::from_blob(const_cast<float*>(values.data()),
                       {1, channels, extent.z, extent.y, extent.x}, at::TensorOptions(device));
}

// A network takes one sigma for a tile.
float MeanSigma(const TileTask& task, at::Device device) {
  if (task.sigma_map.empty()) return task.given_sigma();
  return View(task.sigma_map, task.extent, device).mean(at::kDouble).item<float>();
}

// Linear in the logarithm of sigma between two steps, and level beyond the ends.
double Timestep(const std::vector<double>& sigmas, double sigma) {
  const auto above = std::ranges::upper_bound(sigmas, sigma);
  if (above == sigmas.begin()) return 0;
  const auto step = static_cast<double>(above - sigmas.begin() - 1);
  if (above == sigmas.end()) return step;
  return step + std::log(sigma / above[-1]) / std::log(*above / above[-1]);
}

double ConditionFor(const Convention& convention, double sigma) {
  switch (convention.condition) {
    case Condition::kSigma:
      return convention.condition_value * sigma;
    case Condition::kLogSigma:
      return convention.condition_value * std::log(std::max(sigma, kLeastSigma));
    case Condition::kTimestep:
      return Timestep(convention.sigmas, sigma);
    default:
      return convention.condition_value;
  }
}

// The clean image, in the network's units, is this mixture of the noisy one and the answer.
struct Mixture {
  double noisy;
  double answer;
};

Mixture MixtureFor(Prediction prediction, double sigma) {
  switch (prediction) {
    case Prediction::kResidual:
      return {1, -1};
    case Prediction::kEpsilon:
      return {1, -sigma};
    case Prediction::kVelocity:
      return {1 / (1 + sigma * sigma), -sigma / std::hypot(1.0, sigma)};
    default:
      return {0, 1};
  }
}

}  // namespace

std::unique_ptr<Replica> DiffusionUNetKind::Load(const ModelSource& source) const {
  return std::make_unique<ImportedModel>(NewDiffusionUNet(unet, source), convention, source);
}

std::unique_ptr<Replica> TorchScriptKind::Load(const ModelSource& source) const {
  return std::make_unique<ImportedModel>(LoadTorchScript(source.weights_path, source.device),
                                         convention, source);
}

std::unique_ptr<Replica> AotInductorKind::Load(const ModelSource& source) const {
  return std::make_unique<ImportedModel>(LoadAotInductor(source.weights_path, source.device),
                                         convention, source);
}

Extent ImportedModel::Padded(const Extent& extent) const {
  if (tiling_.is_fixed()) return tiling_.fixed;
  const auto pad = [&](int64_t length) {
    const int64_t multiple = tiling_.multiple;
    return (std::max(length, convention_.min_side) + multiple - 1) / multiple * multiple;
  };
  return {pad(extent.x), pad(extent.y), pad(extent.z)};
}

at::Tensor ImportedModel::Predict(const at::Tensor& image, double gain, double offset,
                                  double sigma) const {
  const Extent extent{image.size(4), image.size(3), image.size(2)};
  // The tile's own voxels in one of the network's tensors.
  const auto inside = [&](const at::Tensor& tensor) {
    const at::Tensor zyx = convention_.x_first ? tensor.transpose(2, 4) : tensor;
    return zyx.narrow(2, 0, extent.z).narrow(3, 0, extent.y).narrow(4, 0, extent.x);
  };
  const Extent padded = Padded(extent);
  std::vector<int64_t> shape = {1, signature_.input_channels, padded.z, padded.y, padded.x};
  if (convention_.x_first) std::swap(shape[2], shape[4]);

  // A diffusion model sees its noisy images at the variance of its clean ones.
  const double shrink =
      convention_.condition == Condition::kTimestep ? 1 / std::hypot(1.0, sigma) : 1;
  std::vector<at::Tensor> inputs = {at::zeros(shape, image.options())};
  inside(inputs[0]).copy_(image);
  inputs[0].mul_(shrink * gain).add_(shrink * offset);
  if (convention_.condition != Condition::kNone) {
    inputs.push_back(at::full({1}, ConditionFor(convention_, sigma), image.options()));
  }

  const std::vector<at::Tensor> answers = network_(inputs);
  const at::Tensor answer = answers.size() == 1 ? answers[0] : at::cat(answers, 1);
  shape[1] = signature_.output_channels();
  TORCH_CHECK(answer.sizes().equals(shape), "the network returned ", answer.sizes(),
              ", but the manifest needs ", at::IntArrayRef(shape));
  TORCH_CHECK(!answer.is_complex(), "the network returned complex values");
  // A copy, since the answer is changed in place and could be a tensor that the network keeps.
  return inside(answer).to(image.options(), /*non_blocking=*/false, /*copy=*/true,
                           at::MemoryFormat::Contiguous);
}

at::Tensor ImportedModel::Compute(const TileTask& task) const {
  const double low = convention_.low;
  const double gain =
      signature_.needs_intensity_scale ? (convention_.high - low) / task.intensity_scale : 1;
  const double sigma = gain * task.mean_sigma;
  const at::Tensor image = View(task.image, task.extent, device_);
  at::Tensor answer = Predict(image, gain, low, sigma);

  if (signature_.denoises()) {
    const Mixture mix = MixtureFor(convention_.prediction, sigma);
    return answer.mul_(mix.answer / gain).add_(image, mix.noisy).add_((mix.noisy - 1) * low / gain);
  }
  int64_t first = 0;
  for (size_t i = 0; i < signature_.maps.size(); ++i) {
    const int64_t channels = signature_.maps[i].channels;
    if (convention_.image_units[i]) answer.narrow(1, first, channels).sub_(low).div_(gain);
    first += channels;
  }
  return answer;
}

void ImportedModel::Run(std::span<TileTask> tasks) const {
  for (TileTask& task : tasks) {
    task.mean_sigma = MeanSigma(task, device_);
    task.live_voxels = task.extent.voxels();
    if (!task.applied_sigma.empty()) {
      View(task.applied_sigma, task.extent, device_).fill_(task.mean_sigma);
    }
    View(task.result(), task.extent, device_).copy_(Compute(task));
  }
}

}  // namespace stillvox::imported
