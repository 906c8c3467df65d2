#include "server/engine/model_check.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/engine/staged_tile.h"
#include "server/schedule/job_spec.h"
#include "server/volume/tile_plan.h"
#include "server/volume/voxels.h"

namespace stillvox {
namespace {

constexpr Extent kProbeExtent{16, 16, 16};
constexpr int64_t kProbeFrames = 16;
constexpr float kSigma = 50;
// All in units of sigma. The noisy phantom itself is 1 from the clean one, so a denoiser that does
// nothing fails the first. Half precision moves an answer by far less than the last.
constexpr double kMaxError = 0.9;
constexpr double kMaxUntrainedError = 1.25;
constexpr double kMaxDisagreement = 0.1;
// An imported model's answer has units of its own, so this is a share of its root mean square.
constexpr double kMaxImportedDisagreement = 0.03;
// Brings the phantom to the range of 0 to 1, which most networks are trained on.
constexpr float kImportedGain = 1e-3F;

// A bright ball on a ramp, with other noise in each frame.
struct Phantom {
  Phantom(const Extent& size, int64_t frame_count, float sigma)
      : extent(size), frames(frame_count), values(frames * extent.voxels()) {
    std::minstd_rand
        generator;  // NOLINT(bugprone-random-generator-seed): the answer must be known.
    std::normal_distribution<float> noise;
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const float x = static_cast<float>(i % extent.x) / extent.x - 0.5F;
      const float y = static_cast<float>(i / extent.x % extent.y) / extent.y - 0.5F;
      const int64_t slice = i / (extent.x * extent.y) % extent.z;
      const float z = static_cast<float>(slice) / extent.z - 0.5F;
      values[i] = (x * x + y * y + z * z < 0.1F ? 900 : 400) + 100 * x + sigma * noise(generator);
    }
  }

  Extent extent;
  int64_t frames;
  std::vector<float> values;
  bool complex = false;
};

// `wanted`, or as much of it as the model takes.
Extent Fit(const Extent& wanted, const TileRule& rule) {
  if (!rule.is_fixed()) return wanted;
  return {std::min(wanted.x, rule.fixed.x), std::min(wanted.y, rule.fixed.y),
          std::min(wanted.z, rule.fixed.z)};
}

// A job of which the phantom is the one tile.
absl::StatusOr<JobPlan> PlanFor(const Phantom& phantom, const Signature& signature, float sigma) {
  JobSpec spec{.voxel_type = phantom.complex ? VoxelType::kComplex64 : VoxelType::kFloat32,
               .noise_model = NoiseModel::kGaussian};
  spec.x = phantom.extent.x;
  spec.y = phantom.extent.y;
  spec.z = phantom.extent.z;
  spec.channels = signature.input_channels;
  spec.frames = phantom.frames;
  if (sigma > 0) spec.sigma = sigma;
  return PlanJob(std::move(spec), {.max_voxels = std::ssize(phantom.values)}, signature);
}

// Gives the model the phantom on each channel and part. Zero for `sigma` has it estimated.
absl::StatusOr<std::vector<float>> Run(Backend& backend, const Model& model, const Phantom& phantom,
                                       float sigma, decltype(&Backend::Run) run = &Backend::Run) {
  const Signature& signature = model.info().signature;
  const Extent& extent = phantom.extent;
  const float gain = model.info().imported ? kImportedGain : 1;
  ABSL_ASSIGN_OR_RETURN(const JobPlan plan, PlanFor(phantom, signature, gain * sigma));
  const int64_t per_channel = plan.parts() * std::ssize(phantom.values);
  std::vector<float> values(signature.widest() * per_channel);
  for (int64_t volume = 0; volume < plan.parts() * plan.volumes; ++volume) {
    const int64_t frame = volume / signature.input_channels % phantom.frames;
    std::ranges::transform(
        std::span(phantom.values).subspan(frame * extent.voxels(), extent.voxels()),
        &values[volume * extent.voxels()], [&](float value) { return gain * value; });
  }
  const std::span staging(reinterpret_cast<float*>(backend.staging().data()), values.size());
  TileTask task{.job = &plan,
                .extent = extent,
                .frames = phantom.frames,
                .parts = plan.parts(),
                .image = staging.first(signature.input_channels * per_channel),
                .noise_model = NoiseModel::kGaussian};
  if (!signature.denoises()) task.maps = staging.first(signature.output_channels() * per_channel);

  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };
  std::vector<CacheLine> lines((plan.findings.bytes + plan.conclusion.bytes) / sizeof(CacheLine) +
                               1);
  const std::span<std::byte> notes = std::as_writable_bytes(std::span(lines));
  const FirstPass first{plan, notes.first(plan.findings.bytes),
                        notes.subspan(plan.findings.bytes, plan.conclusion.bytes)};
  task.conclusion = first.conclusion;

  const Box all{{}, {std::ssize(values), 1, 1}};
  backend.queue().Copy(staging.data(), all, values.data(), all, sizeof(float));
  absl::Status status;
  if (plan.opening_pass() == Pass::kFirst) {
    TileTask measured = task;
    measured.pass = Pass::kFirst;
    measured.findings = first.findings;
    status = (backend.*run)(model, {&measured, 1});
    status.Update(WaitFor(backend.queue()));
    if (status.ok()) status = backend.Conclude(model, first);
    status.Update(WaitFor(backend.queue()));
  }
  if (status.ok()) status = (backend.*run)(model, {&task, 1});
  backend.queue().Copy(values.data(), all, staging.data(), all, sizeof(float));
  status.Update(WaitFor(backend.queue()));
  ABSL_RETURN_IF_ERROR(status).SetPrepend()
      << "on a tile of " << extent.x << "x" << extent.y << "x" << extent.z << ": ";
  values.resize(task.result().size());
  return values;
}

absl::Status CheckFailed(std::string_view device, std::string_view why) {
  return absl::FailedPreconditionError(
      absl::StrCat("the known-answer check failed on ", device, ": the result is ", why));
}

// What the distance between two answers is measured in.
struct Unit {
  double size = kSigma;
  std::string_view name = "sigma";
};

Unit RootMeanSquare(const std::vector<float>& values) {
  double sum = std::numeric_limits<float>::min();
  for (const double value : values) sum += value * value;
  return {std::sqrt(sum / static_cast<double>(values.size())), "of its own size"};
}

// `expected` repeats if it is the shorter.
absl::Status CheckNear(const std::vector<float>& answer, const std::vector<float>& expected,
                       double limit, const Unit& unit, std::string_view device,
                       std::string_view what) {
  double sum = 0;
  for (size_t i = 0; i < answer.size(); ++i)
    sum += std::pow(answer[i] - expected[i % expected.size()], 2);
  const double distance = std::sqrt(sum / static_cast<double>(answer.size())) / unit.size;
  if (distance <= limit) return absl::OkStatus();
  return CheckFailed(device, absl::StrCat(distance, " ", unit.name, " from ", what,
                                          ", and at most ", limit, " is allowed"));
}

absl::Status CheckRemovesNoise(Backend& backend, const Model& model, const Phantom& probe,
                               const std::vector<float>& answer, const std::vector<float>& clean,
                               std::string_view device) {
  const std::string_view what = "the clean phantom";
  if (model.info().untrained) {
    return CheckNear(answer, clean, kMaxUntrainedError, {}, device, what);
  }
  absl::Status status = CheckNear(answer, clean, kMaxError, {}, device, what);
  if (status.ok() && model.info().signature.sigma == SigmaUse::kGivenOrEstimated) {
    ABSL_ASSIGN_OR_RETURN(const auto blind, Run(backend, model, probe, 0));
    status = CheckNear(blind, clean, kMaxError, {}, device,
                       absl::StrCat(what, " when the model estimates sigma"));
  }
  ABSL_RETURN_IF_ERROR(status) << "the weights are damaged or need more training (the manifest of "
                                  "a model for tests may say \"untrained\": true)";
  return absl::OkStatus();
}

absl::Status CheckInfo(const ModelInfo& info) {
  if (!IsPlainName(info.name) || info.version == 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "its name is ", Quoted(info.name), " and its version ", info.version,
        "; use 1 to 64 letters, digits, '-', '_' or '.', and a version of at least 1"));
  }
  if (const int64_t channels = info.signature.widest();
      info.tiling.max_voxels > kMaxTileVoxels / channels) {
    return absl::InvalidArgumentError(
        absl::StrCat("its tiles have ", info.tiling.max_voxels, " voxels; the limit is ",
                     kMaxTileVoxels / channels,
                     channels > 1 ? absl::StrCat(" at ", channels, " channels") : ""));
  }
  const int64_t frames = info.signature.max_frames;
  const TileRule rule = info.tiling.ForFrames(frames);
  if (rule.fixed.voxels() > rule.max_voxels) {
    return absl::InvalidArgumentError(absl::StrCat("its tiles of ", rule.fixed.voxels(),
                                                   " voxels and ", frames,
                                                   " frames are larger than its max_voxels"));
  }
  return CheckTileRule(rule);
}

absl::StatusOr<std::vector<float>> ReferenceAnswer(const std::filesystem::path& folder,
                                                   Runtime& reference, const Phantom& probe) {
  ABSL_ASSIGN_OR_RETURN(const auto model, reference.LoadModel(folder));
  const int64_t bytes = model->info().signature.widest() * probe.values.size() * sizeof(float);
  ABSL_ASSIGN_OR_RETURN(const auto backend, reference.NewBackend(0, bytes));
  return Run(*backend, *model, probe, kSigma);
}

Extent LargestTile(const TileRule& rule) {
  if (rule.is_fixed()) return rule.fixed;
  const auto side =
      static_cast<int64_t>(std::cbrt(rule.max_voxels)) / rule.multiple * rule.multiple;
  return {side, side, rule.max_voxels / (side * side * rule.multiple) * rule.multiple};
}

// Has each GPU worker run a tile of the largest size, and keep the memory that this takes.
absl::Status PlanMemory(const Model& model, int64_t frames, const Runtime& runtime,
                        Engine& engine) {
  const Signature& signature = model.info().signature;
  const float sigma = signature.sigma == SigmaUse::kGivenOrEstimated ? 0 : kSigma;
  std::optional<Phantom> phantom;
  std::set<int> planned;
  return engine.OnEachWorker([&](Backend& backend, int device) -> absl::Status {
    if (!runtime.is_gpu(device)) return absl::OkStatus();
    if (!phantom) {
      phantom.emplace(LargestTile(model.info().tiling.ForFrames(frames)), frames, kSigma);
      phantom->complex = signature.takes_complex && signature.denoises();
    }
    // A first run can take long, so it is not the one that the other workers wait for.
    ABSL_RETURN_IF_ERROR(Run(backend, model, *phantom, sigma).status());
    if (!planned.insert(device).second) return absl::OkStatus();
    return Run(backend, model, *phantom, sigma, &Backend::RunAndReserve).status();
  });
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Model>> LoadCheckedModel(const std::filesystem::path& folder,
                                                              Runtime& runtime, Runtime* reference,
                                                              Engine& engine) {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const Model> model, runtime.LoadModel(folder));
  const ModelInfo& info = model->info();
  ABSL_RETURN_IF_ERROR(CheckInfo(info));

  const Extent extent = Fit(kProbeExtent, info.tiling);
  const int64_t frames =
      std::clamp(kProbeFrames, info.signature.min_frames, info.signature.max_frames);
  const std::vector<float> clean = Phantom(extent, 1, 0).values;
  const Phantom probe(extent, frames, kSigma);
  std::vector<float> expected;
  if (reference != nullptr && !info.device_bound) {
    ABSL_ASSIGN_OR_RETURN(expected, ReferenceAnswer(folder, *reference, probe));
  }
  // A program that was exported for one shape, or not for single slices, fails on this.
  const Extent thin = Fit({info.tiling.multiple + 1, 1, 1}, info.tiling);
  std::map<int, std::vector<float>> first_answers;

  ABSL_RETURN_IF_ERROR(engine.OnEachWorker([&](Backend& backend, int device) -> absl::Status {
    const std::string name = runtime.device_name(device);
    ABSL_ASSIGN_OR_RETURN(const auto answer, Run(backend, *model, probe, kSigma));
    const Unit unit = info.imported ? RootMeanSquare(answer) : Unit();
    if (info.imported) {
      if (!AllFinite(answer)) return CheckFailed(name, "not finite");
      ABSL_RETURN_IF_ERROR(Run(backend, *model, Phantom(thin, frames, kSigma), kSigma).status())
          << "if the network does not take every shape, set tiling.multiple, tiling.min_side or "
             "tiling.shape";
      ABSL_ASSIGN_OR_RETURN(const auto again, Run(backend, *model, probe, kSigma));
      ABSL_RETURN_IF_ERROR(CheckNear(answer, again, 0, unit, name, "that of a second run"));
    } else {
      ABSL_RETURN_IF_ERROR(CheckRemovesNoise(backend, *model, probe, answer, clean, name));
    }
    const std::vector<float>& first = first_answers.try_emplace(device, answer).first->second;
    ABSL_RETURN_IF_ERROR(CheckNear(answer, first, 0, unit, name, "that of another worker"));
    if (expected.empty()) return absl::OkStatus();
    const double limit = info.imported ? kMaxImportedDisagreement : kMaxDisagreement;
    return CheckNear(answer, expected, limit, unit, name, "that of the CPU");
  }));
  // The tile with the most voxels in space, and the one with the most frames.
  for (const int64_t count : std::set{info.signature.min_frames, info.signature.max_frames}) {
    ABSL_RETURN_IF_ERROR(PlanMemory(*model, count, runtime, engine));
  }
  return model;
}

}  // namespace stillvox
