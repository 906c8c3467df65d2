// What the host needs to know of the voxels that it receives.
#ifndef STILLVOX_SERVER_VOLUME_VOXELS_H_
#define STILLVOX_SERVER_VOLUME_VOXELS_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/volume/voxel_type.h"

namespace stillvox {

using kernels::volume::Parts;
using kernels::volume::VoxelBytes;
using kernels::volume::VoxelType;

struct Survey {
  // Whether a finite voxel of a real type is below zero.
  bool negative = false;
  // A complex voxel counts once.
  int64_t non_finite = 0;
};

Survey SurveyVoxels(VoxelType type, const std::byte* voxels, int64_t count);

bool AllFinite(std::span<const float> values);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_VOLUME_VOXELS_H_
