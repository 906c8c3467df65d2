// The order of the passes. A Device has ForEach(items, pass) and Reduce(items, chunk, pass), which
// run one pass over every tile, and T is its networks' type.
#ifndef STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_STAGES_H_
#define STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_STAGES_H_

#include "server/models/adaptive_unet/kernels/background_passes.h"
#include "server/models/adaptive_unet/kernels/cell_passes.h"
#include "server/models/adaptive_unet/kernels/feature_passes.h"
#include "server/models/adaptive_unet/kernels/finish_pass.h"
#include "server/models/adaptive_unet/kernels/phase_passes.h"
#include "server/models/adaptive_unet/kernels/rough_background_passes.h"
#include "server/models/adaptive_unet/kernels/sigma_passes.h"
#include "server/models/adaptive_unet/kernels/work.h"

namespace stillvox::kernels::adaptive {

template <typename T, typename Device>
void Measure(const Work& work, const Device& device) {
  const int quads = Count(work.quads);
  const int cells = Count(work.cells);
  if (work.complex) device.Reduce(quads, kQuadChunk, FindImaginary{});
  device.ForEach(quads, LoadImage{});
  device.ForEach(quads, FlagVoxels{});
  device.Reduce(quads, kQuadChunk, FindLive{});
  device.ForEach(quads, WriteDetail{});
  device.Reduce(cells, kCellChunk, MeasureCell<T>{});
  device.Reduce(cells, kCellChunk, MeasureTissue{});
  device.Reduce(cells, kCellChunk, FindRoughCells{});
  device.ForEach(quads, IfRough<FlagRoughVoxels>{});
  device.Reduce(quads, kQuadChunk, IfRough<FindLive>{});
  device.ForEach(quads, IfRough<WriteDetail>{});
  device.Reduce(cells, kCellChunk, IfRough<MeasureCell<T>>{});
  device.ForEach(Count(work.padded_cells), WriteCellFeatures<T>{});
}

template <int kAxis, typename Device>
void SmoothPhasorsAlong(const Work& work, const Device& device) {
  const int voxels = Count(work.padded);
  device.ForEach(voxels, SumPhaseSteps<kAxis>{});
  device.ForEach(voxels, WritePhaseSteps<kAxis>{});
  device.ForEach(
      voxels, SmoothPhasors<kAxis>{kAxis == 0 ? work.phasors : work.smoothed[0], work.smoothed[1]});
  device.ForEach(voxels, SmoothPhasors<kAxis>{work.smoothed[1], work.smoothed[0]});
}

template <typename T, typename Device>
void Prepare(const Work& work, const Device& device) {
  const int cells = Count(work.cells);
  device.Reduce(cells, kCellChunk, Vote<T>{});
  device.ForEach(cells, SmoothVotes<0>{});
  device.ForEach(cells, SmoothVotes<1>{});
  device.ForEach(cells, SmoothVotes<2>{});
  device.ForEach(Count(work.quads), WriteSigma{});
  device.Reduce(cells, kCellChunk, FindScale{});
  device.ForEach(Count(work.quads), WriteFeatures<T>{});
  if (!work.complex) return;
  device.ForEach(Count(work.padded), WritePhasors{});
  SmoothPhasorsAlong<0>(work, device);
  SmoothPhasorsAlong<1>(work, device);
  SmoothPhasorsAlong<2>(work, device);
  device.Reduce(cells, kCellChunk, FindTrust{});
  device.ForEach(Count(work.padded), WriteComplexFeatures<T>{});
}

template <typename T, typename Device>
void RunStage(Stage stage, const Work& work, const Device& device) {
  if (stage == Stage::kMeasure) Measure<T>(work, device);
  if (stage == Stage::kPrepare) Prepare<T>(work, device);
  if (stage == Stage::kFinish) device.ForEach(Count(work.quads), SubtractNoise<T>{});
}

}  // namespace stillvox::kernels::adaptive

#endif  // STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_STAGES_H_
