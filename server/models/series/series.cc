#include "server/models/series/series.h"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/isfinite.h>
#include <ATen/ops/stack.h>
#include <omp.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "server/models/series/components.h"
#include "server/models/series/findings.h"
#include "server/models/series/magnitude.h"
#include "server/models/series/noise.h"
#include "server/models/series/region.h"

namespace stillvox::series {
namespace {

// In sigmas. Beyond it, float32 would lose the other frames' values in a sum.
constexpr double kLargestValue = 1e6;
// A frame that reads this many times its sigma would be harmed alone.
constexpr double kOverread = 2.5;

Tensor Select(const Tensor& volumes, const Tensor& which) {
  return volumes.defined() ? volumes.index_select(0, which.to(volumes.device())) : volumes;
}

Volumes Select(Volumes volumes, const Tensor& which) {
  for (Tensor* each : {&volumes.images, &volumes.sigma, &volumes.g_factor}) {
    *each = Select(*each, which);
  }
  return volumes;
}

// Real frames, and what is known of their noise. Tensors are (n, z, y, x).
struct Frames {
  void Keep(const Tensor& which) {
    if (which.size(0) == numbers.size(0)) return;
    for (Tensor* each : {&numbers, &levels, &own_levels, &values, &noisy, &sigma, &g_factor}) {
      *each = Select(*each, which);
    }
  }
  int64_t count() const { return numbers.size(0); }

  // These three are on the host: the frames' places in the tile, their mean sigmas, and those that
  // each has alone.
  Tensor numbers;
  Tensor levels;
  Tensor own_levels;
  Tensor values;
  // False where a value is to stay as it is.
  Tensor noisy;
  Tensor sigma;
  Tensor g_factor;
};

// Finds the voxels that are noisy in any frame, and gives the other frames a likely value there.
Region PrepareValues(Frames& frames, bool is_magnitude, bool raw) {
  const Tensor known = (frames.sigma > 0)
                           .logical_and_(frames.values.abs() <
                                         kLargestValue * PerVolume(frames.levels, frames.values));
  const Tensor weights = known.to(at::kFloat);
  Tensor values = at::where(known, frames.values, 0) / PerVolume(frames.levels, frames.values);
  const Tensor means =
      values.mean({1, 2, 3}, true) / weights.mean({1, 2, 3}, true).clamp_min(kTiny);
  const Tensor course = means * weights;
  const Tensor anatomy = (values * course).sum(0) / course.square().sum(0).clamp_min(1);
  values = at::where(known, frames.values, means * anatomy * PerVolume(frames.levels, values));

  frames.noisy = known;
  if (!raw) {
    const Tensor zero = values == 0;
    // A masked background is zeros that have company, or is the same in all frames.
    const Tensor background =
        is_magnitude ? values <= 0 : zero.logical_and(Blur(zero.to(at::kFloat), 1) > 0.2);
    const Tensor varies = (values.amax(0) > values.amin(0)).to(at::kFloat);
    frames.noisy = known.logical_and(~background).logical_and_(Blur(varies, 1) > 0);
  }
  const Region region(frames.noisy.any(0));
  frames.values = values * region.weights();

  const Tensor levels = PerVolume(frames.levels, values);
  const Tensor shape = (frames.sigma / levels * weights).sum(0) / weights.sum(0).clamp_min(1);
  frames.sigma = at::where(known, frames.sigma, levels * at::where(shape > 0, shape, 1));
  return region;
}

// Denoises the frames that gain by it, and leaves only those in `frames`.
class JointDenoiser {
 public:
  JointDenoiser(const VolumeModel& model, const Volumes& tile, bool is_magnitude, Frames& frames)
      : model_(model),
        tile_(tile),
        frames_(frames),
        region_(PrepareValues(frames, is_magnitude, tile.raw)) {
    if (is_magnitude) magnitude_.emplace(std::max(tile.coils, 1), frames.values.device());
  }

  // Returns them denoised, or an undefined tensor if none gains.
  Tensor Run() {
    // Components that were fitted to fewer voxels would follow the noise.
    if (region_.voxels() < 3 * frames_.count() + 64) return {};
    if (!tile_.sigma.defined()) ShareOneMap();
    Tensor precision = FramePrecision();
    const Tensor lower =
        tile_.sigma.defined() ? Tensor() : LevelsBelowTexture(precision, frames_.levels);
    if (lower.defined()) {
      SetSigma(lower, FirstMap());
      precision = FramePrecision();
    }
    frames_.Keep(FindIndependent(precision));
    if (frames_.count() < 2) return {};
    if (!tile_.sigma.defined()) EstimateSigma();

    if (magnitude_) {
      // A frame of noise alone has nothing to gain.
      const Tensor means = region_.Mean(frames_.values / frames_.sigma).cpu();
      frames_.Keep((means > 1.06 * magnitude_->floor()).nonzero().flatten());
      if (frames_.count() < 2) return {};
    }

    Tensor spread = frames_.sigma * SpreadOverSigma();
    const Components components = FindComponents(region_, frames_.values / spread, Overread());
    if (components.members.size(0) == 0) return {};
    frames_.Keep(components.members);
    spread = Select(spread, components.members);
    const Tensor map = (spread / PerVolume(frames_.levels, spread)).mean(0);
    Tensor removed = components.volumes.clone();
    const Tensor signal = FindSignal(region_, components.volumes).to(map.device());
    removed.index_copy_(0, signal, FindNoise(Select(components.volumes, signal), map));
    BlendInFrames(components, map, removed);
    RestoreFindings(region_, components, removed);
    const Tensor result = frames_.values.addcmul(Mix(components.axes.t(), removed), spread, -1);
    return magnitude_
               ? result.clamp_min_(0).mul_(magnitude_->SignalShare(region_, result / frames_.sigma))
               : result;
  }

 private:
  // (z, y, x): how much less than sigma a magnitude varies, as a mean over the frames.
  Tensor SpreadOverSigma() const {
    if (!magnitude_) return at::ones({}, frames_.sigma.options());
    const Tensor means = region_.Smooth(frames_.values / frames_.sigma, 1);
    return magnitude_->Variance(means).mean(0).clamp_min_(magnitude_->least_variance()).sqrt_();
  }

  // On the host: the frames whose anatomy the estimator takes for noise when they are alone.
  Tensor Overread() const {
    const Tensor levels = region_.Mean(frames_.sigma * region_.weights()).cpu() / tile_.sigma_scale;
    return frames_.own_levels > kOverread * levels;
  }

  Tensor FramePrecision() const {
    return Precision(region_, frames_.values / (frames_.sigma * SpreadOverSigma()));
  }

  Tensor FirstMap() const { return frames_.sigma[0] / frames_.levels[0].item<double>(); }

  void SetSigma(const Tensor& levels, const Tensor& map) {
    frames_.levels = levels;
    frames_.sigma = PerVolume(levels, map) * at::where(region_.mask() > 0, map, 1);
  }

  // A bright frame's anatomy often passes for noise, so its level has to be far off to count.
  void ShareOneMap() {
    SetSigma(SnapToMedian(frames_.levels, 1.7),
             (frames_.sigma / PerVolume(frames_.levels, frames_.sigma)).mean(0));
  }

  void EstimateSigma() {
    const Tensor first = FirstMap();
    const Tensor assumed = SpreadOverSigma();
    const NoiseCorrection correction =
        CorrectNoise(model_, region_, frames_.values / (frames_.sigma * assumed), frames_.levels,
                     magnitude_.has_value());
    SetSigma(correction.levels, first * correction.map);
    // What was measured is the spread, whose share of sigma itself depends on sigma.
    for (int i = 0; magnitude_ && i < 2; ++i) {
      const Tensor factor = region_.Smooth(assumed / SpreadOverSigma() * region_.weights(), 2);
      SetSigma(correction.levels, first * correction.map * factor);
    }
    if (frames_.g_factor.defined()) {
      const Tensor noisy = frames_.noisy;
      const Tensor ratios = at::where(noisy, frames_.sigma / frames_.g_factor, 0);
      const Tensor factors = ratios.sum({1, 2, 3}, true) / noisy.sum({1, 2, 3}, true).clamp_min(1);
      frames_.sigma = at::where(noisy, factors * frames_.g_factor, frames_.sigma);
    }
    frames_.sigma *= tile_.sigma_scale;
  }

  // The network gets the volumes in the image's shading, which `map` has.
  Tensor FindNoise(const Tensor& volumes, const Tensor& map) const {
    if (volumes.size(0) == 0) return volumes;
    const Tensor before = volumes * map;
    const Tensor after = before.clone();
    model_.Denoise({.images = after.unsqueeze(1),
                    .mask = region_.mask(),
                    .bricks = tile_.bricks,
                    .sigma = map.expand_as(after).contiguous(),
                    .raw = true});
    return (before - after) / map;
  }

  // A frame that gains little is also denoised alone. The errors of the two ways differ, so a mean
  // is better than either, and forgives a wrong forecast.
  void BlendInFrames(const Components& components, const Tensor& map, Tensor& removed) const {
    const Tensor shares = (0.8 * (components.error_ratios - 0.15)).clamp_max(0.8);
    const Tensor which = (shares > 0.15).nonzero().flatten();
    if (which.size(0) == 0) return;
    const Tensor axes = components.axes.index_select(1, which);
    const Tensor alone = FindNoise(Mix(axes.t(), components.volumes), map);
    removed += Mix(axes * shares.index_select(0, which), alone - Mix(axes.t(), removed));
  }

  const VolumeModel& model_;
  const Volumes& tile_;
  Frames& frames_;
  const Region region_;
  std::optional<MagnitudeNoise> magnitude_;
};

// (n, 2, z, y, x): a unit phasor near each voxel's phase, too smooth to follow its noise.
Tensor PhaseReference(const Tensor& denoised, const Tensor& sigma) {
  const Tensor inside = (sigma > 0).unsqueeze(1);
  Tensor sum =
      at::where(inside, denoised / sigma.unsqueeze(1), 0).clamp_(-kLargestValue, kLargestValue);
  // Within slices only, since the phase may jump between them.
  sum = Blur(sum.unsqueeze(3), 2).squeeze(3);
  // Where there is no signal, the reference is constant.
  sum.select(1, 0).add_(0.3);
  const Tensor length = sum.square().sum(1, true).sqrt_();
  sum.select(1, 0).masked_fill_(length.squeeze(1) < 1e-6, 1);
  return sum / at::where(length < 1e-6, 1, length);
}

Volumes VolumesOf(const TileTask& task, const Tensor& image) {
  const auto view = [&](const auto& array, at::ScalarType type) {
    if (array.empty()) return Tensor();
    void* data = const_cast<void*>(static_cast<const void*>(array.data()));
    return at::from_blob(data, {std::ssize(array)}, image.options().dtype(type))
        .view({-1, task.extent.z, task.extent.y, task.extent.x});
  };
  Volumes volumes{.images = image.transpose(0, 1).clone(at::MemoryFormat::Contiguous),
                  .mask = view(task.mask, at::kByte),
                  .bricks = task.bricks,
                  .sigma = view(task.sigma_map, at::kFloat),
                  .g_factor = view(task.g_factor, at::kFloat),
                  .sigma_scale = task.sigma_scale(),
                  .noise_model = task.noise_model,
                  .coils = task.coils(),
                  .raw = task.job->spec.raw,
                  .white_noise = task.job->spec.raw};
  if (!volumes.sigma.defined() && task.given_sigma() > 0) {
    volumes.sigma = at::full(image[0].sizes(), task.given_sigma(), image.options());
  }
  return volumes;
}

// The work on one tile. Its frames are denoised jointly where that gains, and otherwise just as
// those of a separate job are.
class TileDenoiser {
 public:
  TileDenoiser(const VolumeModel& model, const TileTask& task, Tensor image)
      : model_(model),
        image_(std::move(image)),
        tile_(VolumesOf(task, image_)),
        separate_(task.frames, true) {}

  void Run() {
    // A magnitude may have been stored as complex values.
    const bool complex =
        image_.size(0) == 2 && image_[1].nan_to_num(0, 0, 0).ne(0).any().item<bool>();
    // The phase comes from the separate results.
    reading_ = complex ? model_.Denoise(tile_) : model_.ReadNoise(tile_);
    Join(complex);
    std::vector<int64_t> rest;
    for (int64_t i = 0; i < std::ssize(separate_); ++i) {
      if (separate_[i]) rest.push_back(i);
    }
    if (!complex && !rest.empty()) {
      const Volumes volumes = Select(tile_, Indices(rest));
      model_.Denoise(volumes);
      tile_.images.index_copy_(0, Indices(rest, image_.device()), volumes.images);
    }
    image_.copy_(tile_.images.transpose(0, 1));
  }

  const Reading& reading() const { return reading_; }

 private:
  // Those that have noise.
  Frames FindFrames(Tensor values) const {
    const Tensor levels = MeanSigmas(reading_) / tile_.sigma_scale;
    Frames frames{.numbers = at::arange(levels.size(0)),
                  .levels = levels,
                  .own_levels = levels,
                  .values = std::move(values),
                  .sigma = reading_.sigma / tile_.sigma_scale,
                  .g_factor = tile_.g_factor};
    frames.Keep((levels > kTiny).logical_and_(levels < 1 / kTiny).nonzero().flatten());
    return frames;
  }

  void Join(bool complex) {
    Tensor reference;
    if (complex) reference = PhaseReference(tile_.images, reading_.sigma);
    Frames frames = FindFrames(complex ? (image_.transpose(0, 1) * reference).sum(1) : image_[0]);
    if (frames.count() < 2) return;
    // A bright frame shows no negative voxel even if its noise is Gaussian.
    const bool is_magnitude =
        !complex && std::ranges::all_of(reading_.volumes, [](const VolumeNoise& volume) {
          return volume.is_magnitude || volume.live_voxels == 0;
        });
    const Tensor joint = JointDenoiser(model_, tile_, is_magnitude, frames).Run();
    if (!joint.defined()) return;

    const Tensor which = frames.numbers.to(image_.device());
    const Tensor result = Select(tile_.images, which);
    if (complex) {
      reference = Select(reference, which);
      const Tensor step = (joint - (result * reference).sum(1)).unsqueeze(1) * reference;
      const Tensor sent = Select(image_.transpose(0, 1), which);
      result.copy_(at::where(frames.noisy.unsqueeze(1), result + step, sent));
    } else {
      result.select(1, 0).copy_(at::where(frames.noisy, joint, result.select(1, 0)));
    }
    tile_.images.index_copy_(0, which, result);
    Report(frames, is_magnitude);
  }

  void Report(const Frames& frames, bool is_magnitude) {
    const Tensor which = frames.numbers.to(image_.device());
    const Tensor sigma = frames.sigma * frames.noisy.any(0);
    reading_.sigma.index_copy_(0, which, sigma * (Select(reading_.sigma, which) > 0));
    const Tensor counts = frames.noisy.sum({1, 2, 3}).cpu();
    const Tensor sums = (sigma * frames.noisy).sum({1, 2, 3}, false, at::kDouble).cpu();
    for (int64_t i = 0; i < frames.count(); ++i) {
      const int64_t frame = frames.numbers.const_data_ptr<int64_t>()[i];
      const int64_t count = counts.const_data_ptr<int64_t>()[i];
      const double mean =
          sums.const_data_ptr<double>()[i] / static_cast<double>(std::max<int64_t>(count, 1));
      reading_.volumes[frame] = {mean, count, is_magnitude};
      separate_[frame] = false;
    }
  }

  const VolumeModel& model_;
  // (parts, frames, z, y, x): the task's own, which stays as it was sent until the end.
  const Tensor image_;
  // Its images become the result.
  const Volumes tile_;
  Reading reading_;
  std::vector<bool> separate_;
};

}  // namespace

void Denoise(const VolumeModel& model, c10::Device device, TileTask& task) {
  // Beside a GPU the host has only small matrices, for which the workers' teams of threads would
  // just wait for each other. This setting is the calling thread's own.
  const int threads = at::get_num_threads();
  const absl::Cleanup restore = [threads] { omp_set_num_threads(threads); };
  if (device.is_cuda()) omp_set_num_threads(1);

  const Extent& extent = task.extent;
  const at::TensorOptions options = at::TensorOptions(device).dtype(at::kFloat);
  TileDenoiser denoiser(
      model, task,
      at::from_blob(task.image.data(), {task.parts, task.frames, extent.z, extent.y, extent.x},
                    options));
  denoiser.Run();
  const Reading& reading = denoiser.reading();
  if (!task.applied_sigma.empty()) {
    at::from_blob(task.applied_sigma.data(), reading.sigma.sizes(), options).copy_(reading.sigma);
  }
  double sum = 0;
  bool is_magnitude = true;
  for (const VolumeNoise& volume : reading.volumes) {
    sum += volume.mean_sigma * static_cast<double>(volume.live_voxels);
    task.live_voxels += volume.live_voxels;
    is_magnitude &= volume.is_magnitude;
  }
  task.mean_sigma =
      static_cast<float>(sum / static_cast<double>(std::max<int64_t>(task.live_voxels, 1)));
  task.noise_model = is_magnitude ? NoiseModel::kRician : NoiseModel::kGaussian;
}

}  // namespace stillvox::series
