#include "server/engine/staged_tile.h"

#include "absl/log/absl_check.h"
#include "absl/strings/str_cat.h"

namespace stillvox {
namespace {

using kernels::volume::Cut;
using kernels::volume::Finish;
using kernels::volume::Queue;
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

Voxels ChannelOf(Voxels voxels, int64_t channel) {
  voxels.data += channel * voxels.box.voxels() * VoxelBytes(voxels.type);
  return voxels;
}

StagedInput StageInput(const JobData& data, int64_t stack, const Box& box, Queue& queue,
                       std::span<std::byte>& staging) {
  const JobPlan& plan = data.plan();
  const Box volume{{}, plan.extent};
  const int64_t channels = plan.signature.input_channels;
  const int64_t voxel_bytes = VoxelBytes(plan.spec.voxel_type);
  std::byte* image = Take<std::byte>(staging, channels * box.voxels() * voxel_bytes).data();
  for (int64_t channel = 0; channel < channels; ++channel) {
    queue.Copy(image + channel * box.voxels() * voxel_bytes, box,
               VolumeOf(data, plan.input(Input::kImage), stack * channels + channel, voxel_bytes),
               volume, voxel_bytes);
  }
  uint8_t* mask = nullptr;
  if (plan.mask.bytes > 0) {
    mask = Take<uint8_t>(staging, box.voxels()).data();
    queue.Copy(mask, box, VolumeOf(data, plan.mask, 0, 1), volume, 1);
  }
  return {{image, plan.spec.voxel_type, box},
          mask,
          Take<std::byte>(staging, plan.parts() * box.voxels() * kFloat).data()};
}

// Makes `finish.box` of every output, and copies it to its place. set_values(finish, plane) says
// where the values of one of the plan's planes are.
template <typename SetValues>
void FinishOutputs(const JobData& data, int64_t stack, const StagedInput& input, Finish finish,
                   Queue& queue, const SetValues& set_values) {
  const JobPlan& plan = data.plan();
  finish.output = input.scratch;
  finish.mask = input.mask;
  finish.strength = static_cast<float>(plan.spec.strength);
  finish.input_channels = plan.signature.input_channels;
  for (const Output& output : plan.outputs) {
    finish.kind = output.kind;
    finish.type = output.type;
    const int64_t first_plane =
        output.kind == OutputKind::kSigma ? plan.signature.output_channels() : output.first_channel;
    const int64_t voxel_bytes = VoxelBytes(output.type);
    for (int64_t channel = 0; channel < output.channels; ++channel) {
      finish.input = ChannelOf(input.image, output.kind == OutputKind::kMap ? 0 : channel);
      set_values(finish, first_plane + channel);
      queue.Run(finish);
      queue.Copy(VolumeOf(data, output.region, stack * output.channels + channel, voxel_bytes),
                 {{}, plan.extent}, finish.output, finish.box, voxel_bytes);
    }
  }
}

const float* PlaneOf(const TileTask& task, int64_t plane) {
  const int64_t at = plane * task.extent.voxels();
  const int64_t results = std::ssize(task.result());
  return at < results ? task.result().data() + at : task.applied_sigma.data() + (at - results);
}

// A seam's values, for each part and plane.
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

StagedTile::StagedTile(const JobData& data, int64_t index, bool rician, Queue& queue,
                       std::span<std::byte>& staging)
    : data_(data), queue_(queue), index_(index), tile_(data.plan().tile(index)), live_{tile_.box} {
  const JobPlan& plan = data.plan();
  data.memory().PageLock([&](std::span<std::byte> block) { return queue.PageLock(block); });
  input_ = StageInput(data, tile_.stack, tile_.box, queue, staging);
  if (plan.mask.bytes > 0) {
    live_ = FindLiveBricks(data.array<const uint8_t>(plan.mask).data(), plan.extent, tile_.box);
    if (live_.box.voxels() == 0) return;
    if (!plan.signature.sparse) live_ = {tile_.box};
  }
  for (int part = 0; part < plan.parts(); ++part) tasks_.push_back(CutPart(part, rician, staging));
}

TileTask StagedTile::CutPart(int part, bool rician, std::span<std::byte>& staging) const {
  const JobPlan& plan = data_.plan();
  const JobSpec& spec = plan.spec;
  const Signature& signature = plan.signature;
  const Box& box = live_.box;
  const int64_t channels = signature.input_channels;
  const std::span<float> values = Take<float>(staging, signature.widest() * box.voxels());
  TileTask task{.extent = box.extent,
                .image = values.first(channels * box.voxels()),
                .sigma = static_cast<float>(spec.sigma.value_or(0)),
                .rician = rician,
                .raw = spec.raw,
                .bricks = live_.flags};
  if (!signature.denoises()) task.maps = values.first(signature.output_channels() * box.voxels());
  if (spec.intensity_scale > 0) task.intensity_scale = spec.intensity_scale;
  if (plan.measures_scale()) task.intensity_scale = data_.array<float>(plan.scales)[tile_.stack];

  const bool has_map = spec.sigma_map != SigmaMapMode::kNone && signature.sigma != SigmaUse::kNone;
  const std::span<float> sigma =
      Take<float>(staging, has_map || plan.returns_sigma() ? channels * box.voxels() : 0);
  if (has_map) task.sigma_map = sigma;
  if (plan.returns_sigma()) task.applied_sigma = sigma;

  for (int64_t channel = 0; channel < channels; ++channel) {
    float* image = &task.image[channel * box.voxels()];
    queue_.Run(Cut{ChannelOf(input_.image, channel), part, box, image});
    // The count is at least that of this tile, and filling changes nothing in one without holes.
    if (data_.non_finite_voxels() > 0) {
      queue_.FillHoles(box.extent, image, reinterpret_cast<float*>(input_.scratch));
    }
    if (!has_map) continue;
    const int64_t volume =
        spec.sigma_map == SigmaMapMode::kPerVolume ? tile_.stack * channels + channel : 0;
    queue_.Copy(&sigma[channel * box.voxels()], box,
                VolumeOf(data_, plan.input(Input::kSigmaMap), volume, kFloat), {{}, plan.extent},
                kFloat);
  }
  return task;
}

void StagedTile::Store(std::span<const TileTask> done) const {
  const JobPlan& plan = data_.plan();
  TileNoise& noise = data_.array<TileNoise>(plan.tile_noise)[index_] = {};
  for (const TileTask& task : done) {
    if (task.live_voxels == 0) continue;
    noise.sigma += double{task.mean_sigma} * static_cast<double>(task.live_voxels);
    noise.live_voxels += task.live_voxels;
  }

  const Finish core{.box = plan.grid.core(tile_.slab, tile_.index), .values_box = live_.box};
  FinishOutputs(data_, tile_.stack, input_, core, queue_, [&](Finish& finish, int64_t plane) {
    if (done.empty()) return;
    finish.values = PlaneOf(done.front(), plane);
    finish.part_stride = PlaneOf(done.back(), plane) - finish.values;
  });

  if (plan.seams.bytes == 0) return;
  // What a crop leaves out of a seam keeps stale values, but no voxel of the mask lies there.
  for (const Seam& seam : plan.grid.seams(tile_.slab, tile_.index)) {
    const std::span<float> stored = Stored(data_, tile_.stack, seam);
    for (int64_t array = 0; array < std::ssize(done) * plan.planes(); ++array) {
      queue_.Copy(&stored[array * seam.values() + seam.place * seam.box.voxels()], seam.box,
                  PlaneOf(done[array / plan.planes()], array % plan.planes()), live_.box, kFloat);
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
                       .values_box = seam.box,
                       .part_stride = plan.planes() * seam.values(),
                       .tiles = seam.tiles};
    FinishOutputs(data, tile.stack, input, blend, queue, [&](Finish& finish, int64_t plane) {
      finish.values = values + plane * seam.values();
    });
  }
}

}  // namespace stillvox
