#include "server/schedule/job_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/schedule/controls.h"
#include "server/schedule/series_plan.h"
#include "server/volume/foreground.h"

namespace stillvox {
namespace {

template <typename... Words>
absl::Status Invalid(const Words&... words) {
  return absl::InvalidArgumentError(absl::StrCat(words...));
}

absl::Status CheckShape(const JobSpec& spec) {
  const std::pair<const char*, uint64_t> axes[] = {{"x", spec.x},
                                                   {"y", spec.y},
                                                   {"z", spec.z},
                                                   {"channels", spec.channels},
                                                   {"frames", spec.frames}};
  double voxels = 1;
  for (const auto& [name, size] : axes) {
    // A negative number from a careless client arrives as a huge unsigned one.
    if (const auto as_signed = static_cast<int64_t>(size); as_signed < 1) {
      return Invalid("shape.", name, " is ", as_signed, "; it must be at least 1");
    }
    voxels *= static_cast<double>(size);
  }
  for (const auto& [name, size] : axes) {
    if (size > kMaxExtent) {
      return absl::ResourceExhaustedError(
          absl::StrCat("shape.", name, " is ", size, "; the limit is ", kMaxExtent));
    }
  }
  if (voxels > kMaxJobVoxels) {
    return absl::ResourceExhaustedError(absl::StrCat("shape has ", voxels, " voxels; the limit is ",
                                                     kMaxJobVoxels, ", so send it in parts"));
  }
  return absl::OkStatus();
}

absl::Status CheckNumbers(const JobSpec& spec) {
  // The backend takes sigma as a float, and zero as a request to estimate it.
  using Float = std::numeric_limits<float>;
  if (spec.sigma && !(*spec.sigma >= Float::min() && *spec.sigma <= Float::max())) {
    return Invalid("sigma is ", *spec.sigma,
                   "; it must be a positive, finite float32, or be left out to have it estimated");
  }
  if (!(spec.strength >= 0 && spec.strength <= 1)) {
    return Invalid("strength is ", spec.strength, "; it must be from 0 to 1");
  }
  const std::pair<const char*, double> sizes[] = {{"spacing.x", spec.spacing[0]},
                                                  {"spacing.y", spec.spacing[1]},
                                                  {"spacing.z", spec.spacing[2]},
                                                  {"intensity_scale", spec.intensity_scale}};
  for (const auto& [name, value] : sizes) {
    if (!std::isfinite(value) || value < 0) {
      return Invalid(name, " is ", value, "; it must be finite and positive, or 0 if unknown");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckFitsModel(const JobSpec& spec, const Signature& signature) {
  if (!spec.gives_sigma() && signature.sigma != SigmaUse::kNone) {
    if (spec.raw) return Invalid("raw is set without a noise level; set sigma or sigma_map");
    if (signature.sigma == SigmaUse::kGiven) {
      return Invalid("this model cannot estimate the noise level; set sigma or sigma_map");
    }
  }
  if (signature.input_channels > 1 && std::cmp_not_equal(spec.channels, signature.input_channels)) {
    return Invalid("shape.channels is ", spec.channels, " and shape.frames is ", spec.frames,
                   ", but this model takes ", signature.input_channels,
                   " channels at once; send that many along the channel axis");
  }
  if (std::cmp_less(spec.frames, signature.min_frames)) {
    return Invalid("shape.frames is ", spec.frames, ", but this model needs at least ",
                   signature.min_frames, "; choose another model");
  }
  if (signature.joins_frames() && std::cmp_greater(spec.frames, signature.max_frames)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("shape.frames is ", spec.frames, "; this model's limit is ",
                     signature.max_frames, ", so send it in parts"));
  }
  if (spec.noise_model == NoiseModel::kRician && !signature.removes_rician_bias) {
    return Invalid("noise_model is Rician, which this model has no mode for; leave it out");
  }
  if (signature.denoises()) return absl::OkStatus();
  if (Parts(spec.voxel_type) == 2) {
    return Invalid("voxel_type is complex, but this model makes its maps from real channels");
  }
  if (spec.strength != 1) {
    return Invalid("strength is ", spec.strength,
                   ", but this model's maps cannot be mixed with its input; leave strength out");
  }
  return absl::OkStatus();
}

absl::Status CheckModes(const JobSpec& spec) {
  if (spec.noise_model == NoiseModel::kRician && (spec.raw || Parts(spec.voxel_type) == 2)) {
    return Invalid("noise_model is Rician, but the noise of a ", spec.raw ? "raw" : "complex",
                   " job is Gaussian; leave noise_model out");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Output>> ResolveOutputs(const JobSpec& spec,
                                                   const std::vector<Output>& offered) {
  std::vector<Output> outputs;
  for (const OutputSpec& wanted : spec.outputs) {
    const auto found = std::ranges::find(offered, wanted.name, &Output::name);
    if (found == offered.end()) {
      const auto name = [](std::string* out, const Output& output) { *out += output.name; };
      return Invalid("outputs names ", Quoted(wanted.name), "; the model has ",
                     absl::StrJoin(offered, ", ", name));
    }
    if (std::ranges::count(outputs, wanted.name, &Output::name) > 0) {
      return Invalid("outputs names '", wanted.name, "' twice; ask for each map once");
    }
    Output& output = outputs.emplace_back(*found);
    const bool complex = Parts(spec.voxel_type) == 2 && (output.kind == OutputKind::kDenoised ||
                                                         output.kind == OutputKind::kResidual);
    output.type = wanted.type.value_or(complex ? VoxelType::kComplex64 : VoxelType::kFloat32);
    if ((Parts(output.type) == 2) != complex) {
      return Invalid("outputs asks for '", wanted.name, "' with a ", complex ? "real" : "complex",
                     " voxel_type, but that map is ", complex ? "complex" : "real");
    }
  }
  return outputs;
}

int64_t InCacheLines(int64_t bytes) {
  constexpr int64_t kCacheLine = 64;
  return (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
}

void LayOutMemory(JobPlan& plan) {
  const auto take = [&](int64_t bytes) {
    const Region region{plan.bytes, bytes};
    plan.bytes += InCacheLines(bytes);
    return region;
  };
  const JobSpec& spec = plan.spec;
  constexpr int64_t kFloat = sizeof(float);
  const auto take_map = [&](MapMode mode) {
    const int64_t volumes = mode == MapMode::kPerVolume ? plan.volumes : 1;
    return take(mode == MapMode::kNone ? 0 : volumes * plan.extent.voxels() * kFloat);
  };
  plan.inputs = {take(plan.voxels() * VoxelBytes(spec.voxel_type)), take_map(spec.sigma_map),
                 take(spec.mask_mode == MaskMode::kProvided ? plan.extent.voxels() : 0),
                 take_map(spec.g_factor)};
  plan.mask = plan.input(Input::kMask);
  if (spec.mask_mode == MaskMode::kAutomatic) {
    plan.mask = take(plan.extent.voxels());
    plan.foreground_scratch = take(ForegroundFinder::ScratchBytes(plan.extent));
  }
  for (Output& output : plan.outputs) {
    output.region = take(plan.frames() * plan.stacks_per_run() * output.channels *
                         plan.extent.voxels() * VoxelBytes(output.type));
  }
  plan.seams =
      take(plan.stacks() * plan.grid.seam_values() * plan.parts() * plan.planes() * kFloat);
  plan.tile_noise = take(plan.tiles() * static_cast<int64_t>(sizeof(TileNoise)));
  plan.scales = take(plan.measures_scale() ? plan.stacks() * kFloat : 0);
  if (plan.opening_pass() == Pass::kFirst) {
    const FirstPassBytes bytes = plan.signature.first_pass(plan);
    plan.findings = take(plan.tiles() * InCacheLines(bytes.findings));
    plan.conclusion = take(bytes.conclusion);
  }
}

}  // namespace

std::vector<Output> OutputsOf(const Signature& signature) {
  std::vector<Output> outputs;
  if (signature.denoises()) {
    const int64_t channels = signature.input_channels;
    outputs.push_back({"denoised", OutputKind::kDenoised, 0, channels});
    outputs.push_back({"residual", OutputKind::kResidual, 0, channels});
    if (signature.sigma != SigmaUse::kNone) {
      outputs.push_back({"sigma", OutputKind::kSigma, 0, channels});
    }
    outputs.push_back({"mask", OutputKind::kMask, 0, channels});
  }
  for (int64_t first = 0; const MapInfo& map : signature.maps) {
    outputs.push_back({map.name, OutputKind::kMap, first, map.channels});
    first += map.channels;
  }
  return outputs;
}

bool JobPlan::returns_sigma() const {
  return std::ranges::count(outputs, OutputKind::kSigma, &Output::kind) > 0;
}

NoiseChoice JobPlan::ChooseNoise(const ImageSoFar& image) const {
  const bool open = spec.noise_model == NoiseModel::kUnspecified;
  return open && signature.noise_policy != nullptr ? signature.noise_policy(spec, image)
                                                   : NoiseChoice{spec.noise_model};
}

JobTile JobPlan::tile(int64_t index) const {
  const int64_t slabs = index / grid.tiles_per_slab();
  JobTile tile{slabs / grid.slabs(), slabs % grid.slabs(), index % grid.tiles_per_slab()};
  tile.box = grid.tile(tile.slab, tile.index);
  return tile;
}

int64_t JobPlan::SizeOf(const JobTile& tile) const {
  Extent padded = rule.fixed;
  if (!rule.is_fixed()) {
    for (const auto axis : kAxes) {
      padded.*axis = (tile.box.extent.*axis + rule.multiple - 1) / rule.multiple * rule.multiple;
    }
  }
  return padded.voxels() * parts() * stack_frames() * signature.widest();
}

int64_t JobPlan::TilesWithin(int64_t slices) const {
  if (slices >= this->slices()) return tiles();
  if (spec.mask_mode == MaskMode::kAutomatic) return 0;
  const int64_t stack_slices = signature.input_channels * extent.z;
  const int64_t frame_slices = stacks_per_run() * stack_slices;
  const int64_t run = slices / frame_slices / run_frames;
  // A tile needs every frame and channel, so only the slices of a stack's last volume count.
  slices = std::max<int64_t>(slices - (FirstFrame(run) + run_frames - 1) * frame_slices, 0);
  const int64_t last = measures_scale() ? 0 : slices % stack_slices - (stack_slices - extent.z);
  const int64_t complete = run * stacks_per_run() + slices / stack_slices;
  return (complete * grid.slabs() + grid.SlabsWithin(last)) * grid.tiles_per_slab();
}

int64_t JobPlan::SlicesFinishedBy(int64_t tiles, const Output& output) const {
  // An output goes out in order, so a stack's later volumes wait for all of its first.
  const int64_t width = stacks_per_run();
  if (tiles == this->tiles()) return frames() * width * output.channels * extent.z;
  const int64_t slabs = tiles / grid.tiles_per_slab();
  const int64_t stack = slabs / grid.slabs();
  return (stack / width * run_frames * width + stack % width) * output.channels * extent.z +
         grid.SlicesFinishedBy(slabs % grid.slabs());
}

absl::StatusOr<JobPlan> PlanJob(JobSpec spec, const TileRule& rule, const Signature& signature) {
  spec.channels = std::max<uint64_t>(spec.channels, 1);
  spec.frames = std::max<uint64_t>(spec.frames, 1);
  const std::vector<Output> offered = OutputsOf(signature);
  if (spec.outputs.empty()) spec.outputs.push_back({offered[0].name});
  absl::Status status = CheckShape(spec);
  status.Update(CheckNumbers(spec));
  status.Update(CheckFitsModel(spec, signature));
  status.Update(CheckModes(spec));
  status.Update(CheckControls(spec, signature));
  if (!status.ok()) return status;
  absl::StatusOr<std::vector<Output>> outputs = ResolveOutputs(spec, offered);
  if (!outputs.ok()) return outputs.status();

  if (signature.sigma == SigmaUse::kNone) spec.sigma.reset();
  const bool may_find_real = signature.takes_complex && signature.noise_policy == nullptr;
  if (spec.coils != 0) {
    spec.noise_model = NoiseModel::kRician;
  } else if (spec.raw || (Parts(spec.voxel_type) == 2 && !may_find_real) ||
             !signature.removes_rician_bias) {
    spec.noise_model = NoiseModel::kGaussian;
  }
  const Extent extent{static_cast<int64_t>(spec.x), static_cast<int64_t>(spec.y),
                      static_cast<int64_t>(spec.z)};
  const auto volumes = static_cast<int64_t>(spec.channels * spec.frames);
  if (spec.frame_mode == FrameMode::kJointIfSupported) {
    const bool joins = signature.supports_joint_frames && volumes > 1;
    spec.frame_mode = joins ? FrameMode::kJoint : FrameMode::kSeparate;
  }
  const bool series = spec.frame_mode == FrameMode::kJoint && volumes > 1;
  const int64_t frames = series ? RunFrames(volumes)
                                : static_cast<int64_t>(signature.joins_frames() ? spec.frames : 1);
  TilePlan grid(extent, series ? SeriesRule(rule, extent, frames) : rule.ForFrames(frames),
                spec.tile_offset);
  JobPlan plan{std::move(spec), signature, extent, volumes, std::move(grid), *std::move(outputs)};
  plan.rule = rule;
  plan.run_frames = frames;
  if (plan.tiles() > kMaxJobTiles) {
    return absl::ResourceExhaustedError(absl::StrCat("shape needs ", plan.tiles(),
                                                     " tiles; the limit is ", kMaxJobTiles,
                                                     ", so send it in parts"));
  }
  LayOutMemory(plan);
  return plan;
}

}  // namespace stillvox
