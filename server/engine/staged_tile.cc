#include "server/engine/staged_tile.h"

#include <algorithm>

#include "absl/log/absl_check.h"
#include "absl/strings/str_cat.h"

namespace stillvox {
namespace {

using kernels::volume::Cut;
using kernels::volume::Exclude;
using kernels::volume::Finish;
using kernels::volume::Queue;
using kernels::volume::Scale;
using kernels::volume::Voxels;

constexpr int64_t kFloat = sizeof(float);
constexpr int64_t kAlignment = 256;

template <typename T>
std::span<T> Take(std::span<std::byte>& staging, int64_t count) {
  const std::span<T> taken(reinterpret_cast<T*>(staging.data()), count);
  const size_t bytes = (taken.size_bytes() + kAlignment - 1) / kAlignment * kAlignment;
  // Nothing would notice a kernel that wrote beyond the end.
  ABSL_CHECK_LE(bytes, staging.size());
  staging = staging.subspan(bytes);
  return taken;
}

// One volume of an array that has several.
std::byte* VolumeOf(const JobData& data, const Region& region, int64_t volume,
                    int64_t voxel_bytes) {
  return &data.array<std::byte>(region)[volume * data.plan().extent.voxels() * voxel_bytes];
}

Voxels VolumeOf(Voxels voxels, int64_t volume) {
  voxels.data += volume * voxels.box.voxels() * VoxelBytes(voxels.type);
  return voxels;
}

// Arrays of one box, each `step` arrays after the one before.
template <typename Byte>
struct Volumes {
  Byte* data;
  Box box;
  int64_t step = 1;
};

// As Queue::Copy, for `count` pairs of arrays.
void CopyVolumes(Queue& queue, const Volumes<void>& to, const Volumes<const void>& from,
                 int64_t count, int64_t voxel_bytes) {
  const int64_t to_bytes = to.box.voxels() * voxel_bytes;
  const int64_t from_bytes = from.box.voxels() * voxel_bytes;
  const bool same_rows =
      to.box.origin.x == from.box.origin.x && to.box.extent.x == from.box.extent.x;
  // A slice can then pass for one row, which leaves an axis for the volumes. A GPU's copy steps
  // over less than 2 GiB.
  if (count > 1 && same_rows && to.step == 1 && from.step == 1 &&
      std::max(to_bytes, from_bytes) <= INT32_MAX) {
    const auto folded = [&](const Box& box) {
      const auto& [origin, extent] = box;
      return Box{{origin.y * extent.x, origin.z, 0}, {extent.y * extent.x, extent.z, count}};
    };
    return queue.Copy(to.data, folded(to.box), from.data, folded(from.box), voxel_bytes);
  }
  for (int64_t i = 0; i < count; ++i) {
    queue.Copy(static_cast<std::byte*>(to.data) + i * to.step * to_bytes, to.box,
               static_cast<const std::byte*>(from.data) + i * from.step * from_bytes, from.box,
               voxel_bytes);
  }
}

// Arrays of a box that follow each other are one array of this box.
Box Stacked(Box box, int64_t count) {
  box.extent.z *= count;
  return box;
}

StagedInput StageInput(const JobData& data, int64_t stack, const Box& box, Queue& queue,
                       std::span<std::byte>& staging) {
  const JobPlan& plan = data.plan();
  const Box volume{{}, plan.extent};
  const int64_t frames = plan.stack_frames();
  const int64_t channels = plan.signature.input_channels;
  const int64_t voxel_bytes = VoxelBytes(plan.spec.voxel_type);
  const int64_t volume_bytes = box.voxels() * voxel_bytes;
  std::byte* image = Take<std::byte>(staging, frames * channels * volume_bytes).data();
  for (int64_t channel = 0; channel < channels; ++channel) {
    const std::byte* first = VolumeOf(data, plan.input(Input::kImage),
                                      plan.VolumeIndex(stack, 0, channel, channels), voxel_bytes);
    CopyVolumes(queue, {image + channel * volume_bytes, box, channels},
                {first, volume, plan.stacks_per_run() * channels}, frames, voxel_bytes);
  }
  uint8_t* mask = nullptr;
  if (plan.mask.bytes > 0) {
    mask = Take<uint8_t>(staging, box.voxels()).data();
    queue.Copy(mask, box, VolumeOf(data, plan.mask, 0, 1), volume, 1);
  }
  return {{image, plan.spec.voxel_type, box},
          mask,
          Take<std::byte>(staging, frames * plan.parts() * box.voxels() * kFloat).data()};
}

// Makes `finish.box` of every output, and copies it to its place. set_values(finish, plane) says
// where the values of one of the plan's planes are.
template <typename SetValues>
void FinishOutputs(const JobData& data, int64_t stack, const StagedInput& input, Finish finish,
                   Queue& queue, const SetValues& set_values) {
  const JobPlan& plan = data.plan();
  finish.mask = input.mask;
  finish.strength = static_cast<float>(plan.spec.strength);
  finish.input_channels = plan.signature.input_channels;
  const int64_t results = plan.signature.output_channels();
  const int64_t first_frame = plan.BorrowedFrames(stack);
  for (const Output& output : plan.outputs) {
    finish.kind = output.kind;
    finish.type = output.type;
    const int64_t voxel_bytes = VoxelBytes(output.type);
    for (int64_t channel = 0; channel < output.channels; ++channel) {
      finish.output = input.scratch;
      for (int64_t frame = first_frame; frame < plan.stack_frames(); ++frame) {
        const int64_t i = frame * output.channels + channel;
        finish.input = VolumeOf(
            input.image, output.kind == OutputKind::kMap ? frame * finish.input_channels : i);
        set_values(finish, output.kind == OutputKind::kSigma
                               ? plan.stack_frames() * results + i
                               : frame * results + output.first_channel + channel);
        queue.Run(finish);
        finish.output += finish.box.voxels() * voxel_bytes;
      }
      const int64_t to = plan.VolumeIndex(stack, first_frame, channel, output.channels);
      CopyVolumes(queue,
                  {VolumeOf(data, output.region, to, voxel_bytes),
                   {{}, plan.extent},
                   plan.stacks_per_run() * output.channels},
                  {input.scratch, finish.box}, plan.stack_frames() - first_frame, voxel_bytes);
    }
  }
}

// Both parts of a task that has two share their sigma.
const float* PlaneOf(std::span<const TileTask> tasks, int64_t part, int64_t plane) {
  const TileTask& task = part == 0 ? tasks.front() : tasks.back();
  const int64_t at = plane * task.extent.voxels();
  const int64_t results = std::ssize(task.result()) / task.parts;
  if (at >= results) return task.applied_sigma.data() + (at - results);
  return task.result().data() + (part - task.part) * results + at;
}

// A seam's values: from each of its tiles, an array of its box for each part and plane.
std::span<float> Stored(const JobData& data, int64_t stack, const Seam& seam) {
  const JobPlan& plan = data.plan();
  const int64_t arrays = plan.parts() * plan.planes();
  return data.array<float>(plan.seams)
      .subspan((stack * plan.grid.seam_values() + seam.offset) * arrays, seam.values() * arrays);
}

}  // namespace

int64_t StagingBytes(const BatchLimits& limits) {
  // At most a float each for the input, the image, its sigma and an output, and a byte of the mask.
  return (4 * kFloat + 1) * limits.voxels + 7 * kAlignment * limits.tiles;
}

absl::Status WaitFor(Queue& queue) {
  const kernels::volume::Outcome outcome = queue.Wait();
  if (outcome.device_lost) {
    return absl::UnavailableError(absl::StrCat("the device is lost: ", outcome.error));
  }
  if (!outcome.error.empty()) {
    return absl::InternalError(absl::StrCat("moving voxels failed: ", outcome.error));
  }
  if (outcome.finite) return absl::OkStatus();
  return absl::InternalError(
      "the model's result is not finite; check that sigma and the image are in the same units");
}

StagedTile::StagedTile(const JobData& data, int64_t index, Pass pass, NoiseModel noise_model,
                       Queue& queue, std::span<std::byte>& staging)
    : data_(data), queue_(queue), index_(index), tile_(data.plan().tile(index)), live_{tile_.box} {
  const JobPlan& plan = data.plan();
  data.memory().PageLock([&](std::span<std::byte> block) { return queue.PageLock(block); });
  const std::span<std::byte> findings = data.first_pass().FindingsOf(index);
  if (pass == Pass::kFirst) std::ranges::fill(findings, std::byte{0});
  input_ = StageInput(data, tile_.stack, tile_.box, queue, staging);
  if (plan.mask.bytes > 0) {
    live_ = FindLiveBricks(data.array<const uint8_t>(plan.mask).data(), plan.extent, tile_.box);
    if (live_.box.voxels() == 0) return;
    if (!plan.signature.sparse) live_ = {tile_.box};
  }

  // To a plain denoiser of Gaussian noise, the parts of a complex image are two images.
  const bool joins_parts = plan.signature.takes_complex && !plan.spec.raw;
  TileTask task{.job = &plan,
                .pass = pass,
                .index = index,
                .stack = tile_.stack,
                .origin = live_.box.origin,
                .extent = live_.box.extent,
                .frames = plan.stack_frames(),
                .parts = joins_parts ? plan.parts() : 1,
                .noise_model = noise_model,
                .bricks = live_.flags};
  if (plan.spec.intensity_scale > 0) task.intensity_scale = plan.spec.intensity_scale;
  if (plan.measures_scale()) task.intensity_scale = data.array<float>(plan.scales)[tile_.stack];
  if (pass == Pass::kFirst) task.findings = findings;
  if (pass == Pass::kMain) task.conclusion = data.first_pass().conclusion;
  for (; task.part < plan.parts(); task.part += task.parts) {
    CutImage(tasks_.emplace_back(task), staging);
    CutSigma(tasks_.back(), staging);
  }
  if (plan.signature.takes_mask && input_.mask != nullptr) CutMask();
}

void StagedTile::CutImage(TileTask& task, std::span<std::byte>& staging) const {
  const Signature& signature = data_.plan().signature;
  const Box& box = live_.box;
  const int64_t per_channel = task.parts * task.frames * box.voxels();
  const std::span<float> values = Take<float>(staging, signature.widest() * per_channel);
  task.image = values.first(signature.input_channels * per_channel);
  if (!signature.denoises()) task.maps = values.first(signature.output_channels() * per_channel);

  const int64_t volumes = task.frames * signature.input_channels;
  const int64_t at_once = box == tile_.box ? volumes : 1;
  for (int64_t i = 0; i < task.parts * volumes; i += at_once) {
    Voxels input = VolumeOf(input_.image, i % volumes);
    input.box = Stacked(input.box, at_once);
    const int part = task.part + static_cast<int>(i / volumes);
    queue_.Run(Cut{input, part, Stacked(box, at_once), &task.image[i * box.voxels()]});
  }
  // The count is at least that of this tile, and filling changes nothing in one without holes.
  if (signature.takes_holes || data_.non_finite_voxels() == 0) return;
  for (int64_t i = 0; i < task.parts * volumes; ++i) {
    float* image = &task.image[i * box.voxels()];
    if (signature.takes_mask && input_.mask != nullptr) {
      queue_.Run(Exclude{box, image, input_.mask, tile_.box});
    }
    queue_.FillHoles(box.extent, image, reinterpret_cast<float*>(input_.scratch));
  }
}

void StagedTile::CutSigma(TileTask& task, std::span<std::byte>& staging) const {
  const JobPlan& plan = data_.plan();
  const JobSpec& spec = plan.spec;
  if (plan.signature.sigma == SigmaUse::kNone) return;
  const Box& box = live_.box;
  const int64_t channels = plan.signature.input_channels;
  const int64_t volumes = task.frames * channels;
  // A job has at most one of the two maps.
  const bool relative = spec.g_factor != MapMode::kNone;
  const MapMode mode = relative ? spec.g_factor : spec.sigma_map;
  const Region& map = plan.input(relative ? Input::kGFactor : Input::kSigmaMap);
  // One number cannot give the sigmas of a tile with several volumes.
  const bool needs_map = mode != MapMode::kNone || (spec.volume_sigmas && volumes > 1);
  if (!needs_map && !plan.returns_sigma()) return;
  const std::span<float> sigma = Take<float>(staging, volumes * box.voxels());
  if (plan.returns_sigma()) task.applied_sigma = sigma;
  if (!needs_map) return;
  (plan.estimates_sigma() ? task.g_factor : task.sigma_map) = sigma;
  for (int64_t i = 0; i < volumes; ++i) {
    const int64_t volume = plan.VolumeIndex(tile_.stack, i / channels, i % channels, channels);
    float* values = &sigma[i * box.voxels()];
    if (mode != MapMode::kNone) {
      queue_.Copy(values, box,
                  VolumeOf(data_, map, mode == MapMode::kPerVolume ? volume : 0, kFloat),
                  {{}, plan.extent}, kFloat);
    }
    if (plan.estimates_sigma()) continue;
    const auto factor = static_cast<float>(
        spec.sigma_map != MapMode::kNone ? spec.sigma_scale : plan.GivenSigma(volume));
    const bool fill = mode == MapMode::kNone;
    if (fill || factor != 1) queue_.Run(Scale{box, values, factor, fill});
  }
}

void StagedTile::CutMask() {
  const uint8_t* mask = input_.mask;
  if (live_.box != tile_.box) {
    // The scratch is free from the last fill until the first output is made.
    queue_.Copy(input_.scratch, live_.box, mask, tile_.box, 1);
    mask = reinterpret_cast<const uint8_t*>(input_.scratch);
  }
  for (TileTask& task : tasks_) task.mask = std::span(mask, live_.box.voxels());
}

void StagedTile::Store(std::span<const TileTask> done) const {
  const JobPlan& plan = data_.plan();
  TileNoise& noise = data_.array<TileNoise>(plan.tile_noise)[index_] = {};
  for (const TileTask& task : done) {
    noise.gaussian |= task.noise_model == NoiseModel::kGaussian;
    if (task.live_voxels == 0) continue;
    noise.sigma += double{task.mean_sigma} * static_cast<double>(task.live_voxels);
    noise.live_voxels += task.live_voxels;
  }

  const Finish core{.box = plan.grid.core(tile_.slab, tile_.index), .values_box = live_.box};
  FinishOutputs(data_, tile_.stack, input_, core, queue_, [&](Finish& finish, int64_t plane) {
    if (done.empty()) return;
    finish.values = PlaneOf(done, 0, plane);
    finish.part_stride = PlaneOf(done, plan.parts() - 1, plane) - finish.values;
  });

  if (plan.seams.bytes == 0 || done.empty()) return;
  // What a crop leaves out of a seam keeps stale values, but no voxel of the mask lies there.
  const int64_t results = plan.stack_frames() * plan.signature.output_channels();
  for (const Seam& seam : plan.grid.seams(tile_.slab, tile_.index)) {
    const std::span<float> stored = Stored(data_, tile_.stack, seam);
    const auto store = [&](int64_t part, int64_t plane, int64_t count) {
      const int64_t array = (seam.place * plan.parts() + part) * plan.planes() + plane;
      CopyVolumes(queue_, {&stored[array * seam.box.voxels()], seam.box},
                  {PlaneOf(done, part, plane), live_.box}, count, kFloat);
    };
    for (int64_t part = 0; part < plan.parts(); ++part) {
      store(part, 0, results);
      if (plan.returns_sigma()) store(part, results, plan.planes() - results);
    }
  }
}

void BlendSeamsBelow(const JobData& data, int64_t index, Queue& queue,
                     std::span<std::byte> staging) {
  const JobPlan& plan = data.plan();
  const JobTile tile = plan.tile(index);
  for (const Seam& seam : plan.grid.seams(tile.slab, tile.index)) {
    if (!seam.is_last()) continue;
    // A tile is at least two overlaps wide, so a seam has no more values than a tile has voxels.
    std::span<std::byte> room = staging;
    const StagedInput input = StageInput(data, tile.stack, seam.box, queue, room);
    const std::span<const float> stored = Stored(data, tile.stack, seam);
    const Box all{{}, {std::ssize(stored), 1, 1}};
    float* values = Take<float>(room, all.voxels()).data();
    queue.Copy(values, all, stored.data(), all, kFloat);
    const Finish blend{.box = seam.box,
                       .values_box = Stacked(seam.box, plan.parts() * plan.planes()),
                       .part_stride = plan.planes() * seam.box.voxels(),
                       .tiles = seam.tiles};
    FinishOutputs(data, tile.stack, input, blend, queue, [&](Finish& finish, int64_t plane) {
      finish.values = values + plane * seam.box.voxels();
    });
  }
}

}  // namespace stillvox
