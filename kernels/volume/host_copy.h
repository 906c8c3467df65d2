// Copying boxes on the host: in the CPU's queue, and through the page-locked buffer of a GPU's.
#ifndef STILLVOX_KERNELS_VOLUME_HOST_COPY_H_
#define STILLVOX_KERNELS_VOLUME_HOST_COPY_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/volume/box.h"

namespace stillvox::kernels::volume {

// As Queue::Copy.
inline void CopyOnHost(void* to, const Box& to_box, const void* from, const Box& from_box,
                       int64_t voxel_bytes) {
  const Box box = Intersection(to_box, from_box);
  if (box.voxels() == 0) return;
  // Whole rows join into one.
  const bool whole = box.extent.x == to_box.extent.x && box.extent.x == from_box.extent.x;
  const int64_t rows = whole ? box.extent.y : 1;
  for (Extent at = box.origin; at.z < box.origin.z + box.extent.z; ++at.z) {
    for (at.y = box.origin.y; at.y < box.origin.y + box.extent.y; at.y += rows) {
      std::memcpy(static_cast<std::byte*>(to) + to_box.IndexOf(at) * voxel_bytes,
                  static_cast<const std::byte*>(from) + from_box.IndexOf(at) * voxel_bytes,
                  rows * box.extent.x * voxel_bytes);
    }
  }
}

// Calls visit(piece) for boxes of at most `most_voxels` that hold each voxel of `box` once. They
// keep their rows, and then their slices, whole for as long as they can.
template <typename Visit>
void ForEachPiece(const Box& box, int64_t most_voxels, const Visit& visit) {
  if (box.voxels() == 0) return;
  Extent step;
  for (int64_t room = most_voxels; const auto axis : kAxes) {
    step.*axis = std::min(box.extent.*axis, room);
    room /= step.*axis;
  }
  for (int64_t z = 0; z < box.extent.z; z += step.z) {
    for (int64_t y = 0; y < box.extent.y; y += step.y) {
      for (int64_t x = 0; x < box.extent.x; x += step.x) {
        visit(Intersection(box, {{box.origin.x + x, box.origin.y + y, box.origin.z + z}, step}));
      }
    }
  }
}

}  // namespace stillvox::kernels::volume

#endif  // STILLVOX_KERNELS_VOLUME_HOST_COPY_H_
