#include "server/models/residual_unet/kernels/tile.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "server/models/residual_unet/kernels/work.h"

namespace stillvox::kernels {
namespace {

using std::to_string;
using tile::TileState;
using tile::Work;

Status Error(const std::string& text) { return Status("tile: " + text); }

bool IsAligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

bool IsUsable(const void* pointer) { return pointer != nullptr && IsAligned(pointer); }

bool Estimates(const TileBatch& batch) {
  return std::ranges::any_of(batch.tiles, [](const Tile& t) { return TileState{t}.estimates(); });
}

Status CheckShapes(const TileBatch& batch) {
  const TileExtent& padded = batch.padded;
  const auto pads = [](int length, int to) {
    return length > 0 && to >= length && to % TileBatch::kCell == 0;
  };
  if (!pads(batch.extent.x, padded.x) || !pads(batch.extent.y, padded.y) ||
      !pads(batch.extent.z, padded.z) || 1.0 * padded.x * padded.y * padded.z > INT32_MAX) {
    return Error(Show(batch.extent) + " is padded to " + Show(padded) +
                 "; that must hold it, in multiples of 4 and under 2^31 voxels");
  }
  if (batch.tiles.empty() || batch.tiles.size() > TileBatch::kMaxTiles) {
    return Error("there are " + to_string(batch.tiles.size()) + " tiles; a batch has 1 to " +
                 to_string(TileBatch::kMaxTiles));
  }
  const size_t bricks = batch.tiles.size() * Count(InUnits(padded, TileBatch::kBrick));
  if (!batch.bricks.empty() && batch.bricks.size() != bricks) {
    return Error("the mask has " + to_string(batch.bricks.size()) + " bricks, and the tiles " +
                 to_string(bricks));
  }
  const auto [filters, channels, smoothing] = batch.estimator.shape;
  if (Estimates(batch) && (std::min({filters, channels, smoothing}) < 1 || smoothing % 2 == 0 ||
                           std::max(filters, channels) > EstimatorShape::kMaxWidth)) {
    return Error("the estimator has " + to_string(filters) + " filters, " + to_string(channels) +
                 " channels and a smoothing of " + to_string(smoothing) +
                 "; supported are widths from 1 to " + to_string(EstimatorShape::kMaxWidth) +
                 " and an odd smoothing");
  }
  return {};
}

Status CheckCall(const TileBatch& batch, [[maybe_unused]] Executor executor) {
  if (Status status = CheckShapes(batch); !status.ok()) return status;
#ifndef STILLVOX_WITH_CUDA
  if (executor.cuda) return Error("this build has no CUDA kernels");
#endif
  if (std::ranges::count(batch.tiles, nullptr, &Tile::image) > 0) return Error("an image is null");
  if (!IsUsable(batch.workspace) || (Estimates(batch) && !IsUsable(batch.estimator.packed))) {
    return Error("the workspace or the estimator is null or not aligned to 16 bytes");
  }
  return {};
}

// Cuts a workspace into its arrays. Without a workspace it only counts their bytes.
class Plan {
 public:
  Plan(const TileBatch& batch, void* workspace, Executor executor)
      : workspace_(static_cast<std::byte*>(workspace)) {
    work_.tiles = static_cast<int>(batch.tiles.size());
    work_.extent = batch.extent;
    work_.padded = batch.padded;
    work_.cells = InUnits(batch.padded, TileBatch::kCell);
    work_.bricks = InUnits(batch.padded, TileBatch::kBrick);
    work_.quad_count = Count(batch.padded) / TileBatch::kCell;
    work_.chunk_count = CeilDiv(work_.quad_count, tile::kChunk);
    work_.cell_count = Count(work_.cells);
    work_.brick_count = Count(work_.bricks);

    work_.states = Take<TileState>(1);
    bricks_start_ = bytes_;
    if (!batch.bricks.empty()) work_.live_bricks = Take<uint8_t>(work_.brick_count);
    work_.chunk_sums = Take<tile::Sums>(work_.chunk_count);
    work_.image = Take<tile::Quad>(work_.quad_count);
    work_.sigma = Take<tile::Quad>(work_.quad_count);
    if (!Estimates(batch)) return;

    work_.layout = {batch.estimator.shape};
    work_.weights = static_cast<const float*>(batch.estimator.packed);
    const size_t activations = size_t{1} * work_.cell_count * work_.layout.width();
    work_.hidden = Take<float>(activations);
    for (void*& array : work_.rectified) {
      array = Take<std::byte>(activations * (executor.cuda ? 2 : 4));
    }
    for (tile::Pair*& array : work_.votes) array = Take<tile::Pair>(work_.cell_count);
    work_.cell_sigma = Take<float>(work_.cell_count);
  }

  const Work& work() const { return work_; }
  size_t bytes() const { return bytes_; }

  // What the workspace must start with, so that one copy brings a device all that it needs.
  std::vector<std::byte> Head(const TileBatch& batch) const {
    std::vector<std::byte> head(bricks_start_ + batch.bricks.size());
    for (size_t i = 0; i < batch.tiles.size(); ++i) {
      const TileState state = {batch.tiles[i]};
      std::memcpy(&head[i * sizeof(state)], &state, sizeof(state));
    }
    std::ranges::copy(std::as_bytes(batch.bricks), head.begin() + bricks_start_);
    return head;
  }

 private:
  template <typename T>
  T* Take(size_t per_tile) {
    constexpr size_t kLine = 128;
    const size_t start = bytes_;
    bytes_ += CeilDiv(work_.tiles * per_tile * sizeof(T), kLine) * kLine;
    return workspace_ == nullptr ? nullptr : reinterpret_cast<T*>(workspace_ + start);
  }

  std::byte* workspace_;
  Work work_ = {};
  size_t bytes_ = 0;
  size_t bricks_start_ = 0;
};

}  // namespace

size_t TileWorkspaceBytes(const TileBatch& batch, Executor executor) {
  return CheckShapes(batch).ok() ? Plan(batch, nullptr, executor).bytes() : 0;
}

Status PrepareTiles(const TileBatch& batch, const PreparedTiles& prepared, Executor executor) {
  if (Status status = CheckCall(batch, executor); !status.ok()) return status;
  if (!IsUsable(prepared.features) || prepared.conditions == nullptr ||
      prepared.summaries == nullptr) {
    return Error("an output is null, or the features are not aligned to 16 bytes");
  }
  const Plan plan(batch, batch.workspace, executor);
  const std::vector<std::byte> head = plan.Head(batch);
#ifdef STILLVOX_WITH_CUDA
  if (executor.cuda) return tile::PrepareOnCuda(plan.work(), head, prepared, executor.stream);
#endif
  std::memcpy(batch.workspace, head.data(), head.size());
  tile::PrepareOnCpu(plan.work(), prepared);
  return {};
}

Status FinishTiles(const TileBatch& batch, const void* noise, Executor executor) {
  if (Status status = CheckCall(batch, executor); !status.ok()) return status;
  if (!IsAligned(noise)) return Error("the noise is not aligned to 16 bytes");
  const Plan plan(batch, batch.workspace, executor);
#ifdef STILLVOX_WITH_CUDA
  if (executor.cuda) return tile::FinishOnCuda(plan.work(), noise, executor.stream);
#endif
  tile::FinishOnCpu(plan.work(), noise);
  return {};
}

}  // namespace stillvox::kernels
