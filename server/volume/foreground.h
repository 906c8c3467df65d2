#ifndef STILLVOX_SERVER_VOLUME_FOREGROUND_H_
#define STILLVOX_SERVER_VOLUME_FOREGROUND_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "server/volume/extent.h"
#include "server/volume/voxels.h"

namespace stillvox {

// Finds one mask for all volumes of a job. It leaves out only what is surely air in each of them.
//
// A volume is judged in cells of about 64 voxels, by their mean magnitude. A cell is air if it is
// all zero or not finite, or if it is as dark as a floor that looks like noise and lies far below
// the bright tissue. The mask has every other cell, whatever lies between two of those along any
// axis, and one cell more on all sides.
class ForegroundFinder {
 public:
  static int64_t ScratchBytes(const Extent& extent);

  // `image` is where the volumes arrive, one after another. `scratch` is aligned for floats.
  ForegroundFinder(VoxelType type, const std::byte* image, const Extent& extent,
                   std::span<std::byte> scratch);

  // The first `slices` slices are there, counted through all volumes. How they were divided
  // between calls plays no part.
  void Advance(int64_t slices);

  // After the last slice: writes 1 or 0 for each voxel of a volume.
  void Finish(std::span<uint8_t> mask);

 private:
  Box VoxelsOf(const Extent& cell) const;
  Extent CellAt(int64_t index) const;
  // Of the cells that share a face with this one, those whose level is above `level` and all.
  std::pair<int, int> CountNeighbours(int64_t index, float level) const;
  void MeasureLayer();
  float Roughness(const Box& box) const;
  // Zero if there are no cells.
  float RoughnessQuantile(std::span<const int64_t> cells, double share) const;
  bool EndsAbruptly(float floor, float air) const;
  float AirLevel() const;
  void MarkTissue();

  const VoxelType type_;
  const Extent extent_;
  const int64_t side_;
  const Extent cells_;
  // The volume that is being measured, and its next layer of cells.
  const std::byte* volume_;
  int64_t slices_before_ = 0;
  int64_t layer_ = 0;
  const std::span<float> levels_;
  const std::span<uint8_t> tissue_;
  const std::span<uint8_t> kept_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_VOLUME_FOREGROUND_H_
