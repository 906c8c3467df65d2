#include "server/models/residual_unet/denoiser.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/torch/tensor_view.h"

namespace stillvox::residual_unet {
namespace {

using kernels::CeilDiv;
using kernels::TileBatch;
using kernels::TileSummary;

static_assert(TileBatch::kBrick == kBrick && TileBatch::kCell == SigmaEstimatorSpec::kCell);

// How many of a tile's bricks are live.
enum class Live { kAll, kSome, kNone };

Extent InBricks(const Extent& extent) {
  return {CeilDiv(extent.x, kBrick), CeilDiv(extent.y, kBrick), CeilDiv(extent.z, kBrick)};
}

Live LiveBricks(const TileTask& task) {
  const int64_t dead = std::ranges::count(task.bricks, 0);
  return dead == 0 ? Live::kAll : dead < std::ssize(task.bricks) ? Live::kSome : Live::kNone;
}

auto GroupKey(const TileTask* task) {
  return std::tuple(task->extent.z, task->extent.y, task->extent.x, LiveBricks(*task));
}

Extent Padded(const Extent& extent, int64_t multiple) {
  const auto pad = [&](int64_t length) { return CeilDiv(length, multiple) * multiple; };
  return {pad(extent.x), pad(extent.y), pad(extent.z)};
}

kernels::TileExtent ForKernels(const Extent& extent) {
  return {static_cast<int>(extent.x), static_cast<int>(extent.y), static_cast<int>(extent.z)};
}

kernels::Tile ForKernels(const TileTask& task) {
  return {.image = task.image.data(),
          .sigma_map = task.sigma_map.empty() ? nullptr : task.sigma_map.data(),
          .sigma = task.given_sigma(),
          .rician = task.noise_model == NoiseModel::kRician,
          .raw = task.job->spec.raw,
          .applied_sigma = task.applied_sigma.empty() ? nullptr : task.applied_sigma.data()};
}

// The tiles' masks over the padded extent. A brick that holds only padding is dead.
std::vector<uint8_t> GatherBricks(std::span<TileTask* const> tasks, const Extent& padded) {
  const Extent from = InBricks(tasks[0]->extent);
  const Extent to = InBricks(padded);
  std::vector<uint8_t> bricks(tasks.size() * to.voxels());
  for (int64_t i = 0; const TileTask* task : tasks) {
    TORCH_CHECK(std::ssize(task->bricks) == from.voxels(), "a tile of ", from.voxels(),
                " bricks has a mask of ", task->bricks.size());
    for (int64_t row = 0; row < from.z * from.y; ++row) {
      std::copy_n(&task->bricks[row * from.x], from.x,
                  &bricks[((i * to.z + row / from.y) * to.y + row % from.y) * to.x]);
    }
    ++i;
  }
  return bricks;
}

}  // namespace

std::unique_ptr<Replica> Kind::Load(const ModelSource& source) const {
  return std::make_unique<Denoiser>(*this, source);
}

Denoiser::Denoiser(const Kind& kind, const ModelSource& source)
    : Denoiser(Weights(source.tensors, source.device), kind, source.info.tiling) {}

Denoiser::Denoiser(Weights&& weights, const Kind& kind, const TileRule& tiling)
    : device_(weights.device()),
      compute_type_(weights.compute_type()),
      tiling_(tiling),
      estimator_(weights, kind.sigma_estimator),
      unet_(weights, kind.unet) {
  weights.CheckAllTaken();
}

void Denoiser::RunGroup(std::span<TileTask* const> tasks, TileSummary* summaries) const {
  const int64_t count = std::ssize(tasks);
  const Extent padded = Padded(tasks[0]->extent, tiling_.multiple);
  const Live live = LiveBricks(*tasks[0]);
  std::vector<kernels::Tile> tiles;
  tiles.reserve(count);
  for (const TileTask* task : tasks) tiles.push_back(ForKernels(*task));
  std::vector<uint8_t> bricks;
  if (live != Live::kAll) bricks = GatherBricks(tasks, padded);
  TileBatch batch = {.extent = ForKernels(tasks[0]->extent),
                     .padded = ForKernels(padded),
                     .tiles = tiles,
                     .bricks = bricks,
                     .estimator = estimator_.view()};

  const at::TensorOptions options(device_);
  const at::Tensor features =
      at::empty({count, TileBatch::kFeatures, padded.z, padded.y, padded.x},
                options.dtype(compute_type_), at::MemoryFormat::ChannelsLast3d);
  const at::Tensor conditions =
      at::empty({count, TileBatch::kConditions}, options.dtype(at::kFloat));
  const kernels::Executor executor = ops::ExecutorOf(features);
  const at::Tensor workspace =
      at::empty(kernels::TileWorkspaceBytes(batch, executor), options.dtype(at::kByte));
  batch.workspace = workspace.mutable_data_ptr();
  ops::ThrowIfFailed(kernels::PrepareTiles(
      batch, {features.mutable_data_ptr(), conditions.mutable_data_ptr<float>(), summaries},
      executor));

  // A GPU's counts could not be read without waiting for it.
  const auto is_blank = [](const TileSummary& summary) { return summary.live_voxels == 0; };
  const bool blank = live == Live::kNone ||
                     (!executor.cuda && std::all_of(summaries, summaries + count, is_blank));
  const at::Tensor noise =
      blank ? at::Tensor() : unet_(features, conditions, bricks).head.contiguous();
  ops::ThrowIfFailed(
      kernels::FinishTiles(batch, blank ? nullptr : noise.const_data_ptr(), executor));
}

void Denoiser::Run(std::span<TileTask> tasks) const {
  if (tasks.empty()) return;
  std::vector<TileTask*> order;
  order.reserve(tasks.size());
  for (TileTask& task : tasks) order.push_back(&task);
  std::ranges::stable_sort(order, {}, GroupKey);

  const at::Tensor summaries =
      at::empty(order.size() * sizeof(TileSummary), at::TensorOptions(device_).dtype(at::kByte));
  for (size_t first = 0, end = 0; first < order.size(); first = end) {
    // Like tiles go through the network together, in the memory of one full tile.
    const int64_t voxels = Padded(order[first]->extent, tiling_.multiple).voxels();
    const size_t most = std::clamp<int64_t>(tiling_.max_voxels / voxels, 1, TileBatch::kMaxTiles);
    const auto key = GroupKey(order[first]);
    while (end < order.size() && end - first < most && GroupKey(order[end]) == key) ++end;
    RunGroup(std::span(order).subspan(first, end - first),
             static_cast<TileSummary*>(summaries.mutable_data_ptr()) + first);
  }

  // This copy waits for the stream, and so for every result.
  const at::Tensor on_host = summaries.cpu();
  const auto* summary = static_cast<const TileSummary*>(on_host.const_data_ptr());
  for (TileTask* task : order) {
    task->mean_sigma = static_cast<float>(summary->mean_sigma);
    task->live_voxels = summary->live_voxels;
    ++summary;
  }
}

}  // namespace stillvox::residual_unet
