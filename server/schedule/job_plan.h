// A job that has been validated, cut into tiles and measured in bytes.
#ifndef STILLVOX_SERVER_SCHEDULE_JOB_PLAN_H_
#define STILLVOX_SERVER_SCHEDULE_JOB_PLAN_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/volume/queue.h"
#include "server/schedule/job_spec.h"
#include "server/schedule/signature.h"
#include "server/volume/tile_plan.h"

namespace stillvox {

// The most voxels along an axis, and the most channels and frames. NIfTI-1 ends at 32,767.
inline constexpr int64_t kMaxExtent = 65536;
inline constexpr int64_t kMaxJobTiles = 1 << 20;
// Keeps all arithmetic on a job's sizes far from overflow.
inline constexpr int64_t kMaxJobVoxels = int64_t{1} << 40;

using kernels::volume::OutputKind;

// A piece of the job's memory.
struct Region {
  int64_t offset = 0;
  int64_t bytes = 0;
};

struct Output {
  std::string name;
  OutputKind kind = OutputKind::kMap;
  // Its place among the channels of a tile's result.
  int64_t first_channel = 0;
  int64_t channels = 1;
  VoxelType type = VoxelType::kFloat32;
  Region region;
};

// What a job can ask of a model. The first is the default.
std::vector<Output> OutputsOf(const Signature& signature);

// A tile of one stack, with both parts of a complex one.
struct JobTile {
  int64_t stack = 0;
  int64_t slab = 0;
  // Within the slab.
  int64_t index = 0;
  Box box;
};

// What the backend reports of a tile's noise.
struct TileNoise {
  // Summed over the live voxels.
  double sigma;
  int64_t live_voxels;
  bool gaussian;
};

// A volume is one channel of one frame, and a stack is the volumes that the model takes at once:
// its input channels, of one frame or of a run of frames. Runs have one length, so the last may
// start within the one before. Tiles are numbered in the order in which the upload completes them.
struct JobPlan {
  int parts() const { return Parts(spec.voxel_type); }
  int64_t stack_frames() const { return run_frames; }
  // A joint job's channels count as frames.
  int64_t frames() const {
    return spec.frame_mode == FrameMode::kJoint ? volumes : static_cast<int64_t>(spec.frames);
  }
  int64_t stacks_per_run() const { return volumes / (frames() * signature.input_channels); }
  int64_t stacks() const { return (frames() + run_frames - 1) / run_frames * stacks_per_run(); }
  int64_t FirstFrame(int64_t run) const {
    return std::min(run * run_frames, frames() - run_frames);
  }
  // How many of a stack's first frames have their results from the run before.
  int64_t BorrowedFrames(int64_t stack) const {
    const int64_t run = stack / stacks_per_run();
    return run * run_frames - FirstFrame(run);
  }
  // Where a stack's frame and channel lie among the volumes of an array with `channels` a stack.
  int64_t VolumeIndex(int64_t stack, int64_t frame, int64_t channel, int64_t channels) const {
    const int64_t width = stacks_per_run();
    return ((FirstFrame(stack / width) + frame) * width + stack % width) * channels + channel;
  }
  int64_t voxels() const { return volumes * extent.voxels(); }
  int64_t slices() const { return volumes * extent.z; }
  int64_t tiles() const { return stacks() * grid.slabs() * grid.tiles_per_slab(); }
  // What a tile counts for in a batch: its voxels and the network's padding, through all parts,
  // frames and channels.
  int64_t SizeOf(const JobTile& tile) const;
  bool returns_sigma() const;
  // The arrays that a part of a tile yields: its result's volumes, then those of its sigma.
  int64_t planes() const {
    return stack_frames() *
           (signature.output_channels() + (returns_sigma() ? signature.input_channels : 0));
  }
  bool estimates_sigma() const {
    return signature.sigma == SigmaUse::kGivenOrEstimated && !spec.gives_sigma();
  }
  // A volume's sigma times the sigma scale, or 0 if the job gives it no single value.
  double GivenSigma(int64_t volume) const {
    return spec.sigma_scale *
           (spec.volume_sigmas ? (*spec.volume_sigmas)[volume] : spec.sigma.value_or(0));
  }
  // If so, a stack's tiles wait for all of its voxels.
  bool measures_scale() const {
    return signature.needs_intensity_scale && spec.intensity_scale == 0 && !spec.raw;
  }
  Pass opening_pass() const { return signature.first_pass != nullptr ? Pass::kFirst : Pass::kMain; }
  NoiseChoice ChooseNoise(const ImageSoFar& image) const;
  const Region& input(Input which) const { return inputs[static_cast<int>(which)]; }

  JobTile tile(int64_t index) const;
  // How many tiles need only the image's first `slices` slices, counted through all volumes.
  int64_t TilesWithin(int64_t slices) const;
  // How many of an output's first slices depend on the first `tiles` tiles only.
  int64_t SlicesFinishedBy(int64_t tiles, const Output& output) const;

  // With `channels` and `frames` at least 1, `noise_model` set if the header settles it, and a
  // `frame_mode` that is separate or joint.
  JobSpec spec;
  Signature signature;
  Extent extent;
  int64_t volumes = 0;
  TilePlan grid;
  std::vector<Output> outputs;
  TileRule rule;
  int64_t run_frames = 1;

  std::array<Region, kInputCount> inputs;
  // The mask that was sent or is found; empty if the job has none.
  Region mask;
  Region foreground_scratch;
  // Floats: for each stack and seam, for each part and plane, the seam's values.
  Region seams;
  Region tile_noise;
  // A float for each stack, if the job measures its intensity scale.
  Region scales;
  // Of a first pass. The findings are in equal shares, one for each tile, on whole cache lines.
  Region findings;
  Region conclusion;
  // All the memory that the job needs.
  int64_t bytes = 0;
};

// INVALID_ARGUMENT names the field; RESOURCE_EXHAUSTED means that the job is above a limit.
absl::StatusOr<JobPlan> PlanJob(JobSpec spec, const TileRule& rule, const Signature& signature);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_SCHEDULE_JOB_PLAN_H_
