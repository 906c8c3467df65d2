#include "server/models/adaptive_unet/kernels/tile.h"

#include <algorithm>
#include <string>
#include <vector>

#include "server/models/adaptive_unet/kernels/work.h"

namespace stillvox::kernels::adaptive {
namespace {

Status Error(const std::string& text) { return Status("adaptive tile: " + text); }

bool IsUsable(const void* pointer) {
  return pointer != nullptr && reinterpret_cast<uintptr_t>(pointer) % 16 == 0;
}

bool Holds(const TileExtent& outer, const TileExtent& inner) {
  return inner.x > 0 && inner.y > 0 && inner.z > 0 && outer.x >= inner.x && outer.y >= inner.y &&
         outer.z >= inner.z && 1.0 * outer.x * outer.y * outer.z < 0x1p30;
}

Status CheckShapes(const Batch& batch) {
  const TileExtent& padded = batch.padded;
  if (!Holds(padded, batch.extent) || (padded.x | padded.y | padded.z) % kCell != 0 ||
      !Holds(batch.padded_cells, InUnits(padded, kCell))) {
    return Error(Show(batch.extent) + " is padded to " + Show(padded) + " voxels and " +
                 Show(batch.padded_cells) +
                 " cells; each must hold the one before, in whole cells and under 2^30 of either");
  }
  if (batch.tiles.empty() || batch.tiles.size() > Batch::kMaxTiles) {
    return Error("there are " + std::to_string(batch.tiles.size()) + " tiles; a batch has 1 to " +
                 std::to_string(Batch::kMaxTiles));
  }
  if (batch.smoothing % 2 != 1) {
    return Error("the smoothing is " + std::to_string(batch.smoothing) +
                 "; it must be odd and positive");
  }
  return {};
}

// Cuts a workspace into its arrays. Without a workspace it only counts their bytes.
class Plan {
 public:
  Plan(const Batch& batch, void* workspace) : workspace_(static_cast<std::byte*>(workspace)) {
    work_ = {.tiles = static_cast<int>(batch.tiles.size()),
             .extent = batch.extent,
             .padded = batch.padded,
             .quads = {batch.padded.x / kCell, batch.padded.y, batch.padded.z},
             .cells = InUnits(batch.padded, kCell),
             .padded_cells = batch.padded_cells,
             .complex = batch.complex,
             .smoothing = batch.smoothing,
             .filters = reinterpret_cast<const Vector<float, kFilters>*>(batch.filters),
             .summaries = batch.summaries};
    const int quads = Count(work_.quads);
    const int cells = Count(work_.cells);
    work_.states = Take<TileState>(1);
    work_.chunk_sums =
        Take<double>(kMaxSums * std::max(CeilDiv(quads, kQuadChunk), CeilDiv(cells, kCellChunk)));
    work_.image = Take<Quad>(quads);
    work_.flags = Take<uint32_t>(quads);
    work_.detail = work_.sigma = Take<Quad>(quads);
    work_.cell_values = Take<Cell>(cells);
    work_.wild_cells = Take<bool>(cells);
    for (Pair*& array : work_.votes) array = Take<Pair>(cells);
    work_.cell_sigma = Take<float>(cells);
    work_.tissue_weights = Take<float>(cells);
    if (!batch.complex) return;
    work_.phasors = Take<Complex>(Count(batch.padded));
    work_.phase_steps = Take<Complex>(Count(batch.padded));
    for (Complex*& array : work_.smoothed) array = Take<Complex>(Count(batch.padded));
  }

  const Work& work() const { return work_; }
  size_t bytes() const { return bytes_; }

 private:
  template <typename T>
  T* Take(int per_tile) {
    constexpr size_t kLine = 128;
    const size_t start = bytes_;
    bytes_ += CeilDiv(sizeof(T) * per_tile * work_.tiles, kLine) * kLine;
    return workspace_ == nullptr ? nullptr : reinterpret_cast<T*>(workspace_ + start);
  }

  std::byte* workspace_;
  Work work_ = {};
  size_t bytes_ = 0;
};

Status Run(Stage stage, const Batch& batch, const NetworkInputs& inputs, const void* answers,
           const Noise& noise, Executor executor) {
  if (Status status = CheckShapes(batch); !status.ok()) return status;
  if (std::ranges::count(batch.tiles, nullptr, &Tile::image) > 0) return Error("an image is null");
  if (!IsUsable(batch.workspace) || !IsUsable(batch.filters) || batch.summaries == nullptr) {
    return Error("the workspace, the filters or the summaries are null or not aligned");
  }
  Work work = Plan(batch, batch.workspace).work();
  work.inputs = inputs;
  work.answers = answers;
  work.noise = noise;
  std::vector<TileState> states;
  if (stage == Stage::kMeasure) {
    for (const Tile& tile : batch.tiles) states.push_back({tile});
  }
  if (executor.cuda) {
#ifdef STILLVOX_WITH_CUDA
    return RunOnCuda(stage, work, states, executor.stream);
#else
    return Error("this build has no CUDA kernels");
#endif
  }
  RunOnCpu(stage, work, states);
  return {};
}

Status Unusable() { return Error("an array of a network is null, or not aligned to 16 bytes"); }

}  // namespace

size_t WorkspaceBytes(const Batch& batch) {
  return CheckShapes(batch).ok() ? Plan(batch, nullptr).bytes() : 0;
}

Status MeasureCells(const Batch& batch, const NetworkInputs& inputs, Executor executor) {
  if (!IsUsable(inputs.features) || inputs.conditions == nullptr) return Unusable();
  return Run(Stage::kMeasure, batch, inputs, nullptr, {}, executor);
}

Status PrepareTiles(const Batch& batch, const void* answers, const NetworkInputs& inputs,
                    Executor executor) {
  if (!IsUsable(answers) || !IsUsable(inputs.features) || inputs.conditions == nullptr ||
      (batch.complex && !IsUsable(inputs.complex_features))) {
    return Unusable();
  }
  return Run(Stage::kPrepare, batch, inputs, answers, {}, executor);
}

Status FinishTiles(const Batch& batch, const Noise& noise, Executor executor) {
  if (!IsUsable(noise.of_value) ||
      (batch.complex && !(IsUsable(noise.along) && IsUsable(noise.across)))) {
    return Unusable();
  }
  return Run(Stage::kFinish, batch, {}, nullptr, noise, executor);
}

}  // namespace stillvox::kernels::adaptive
