#ifndef STILLVOX_KERNELS_VOLUME_VOXEL_TYPE_H_
#define STILLVOX_KERNELS_VOLUME_VOXEL_TYPE_H_

#include <cstdint>

namespace stillvox::kernels::volume {

enum class VoxelType { kInt16, kUint16, kFloat16, kFloat32, kComplex64 };

// The real numbers in one voxel.
constexpr int Parts(VoxelType type) { return type == VoxelType::kComplex64 ? 2 : 1; }

constexpr int64_t VoxelBytes(VoxelType type) {
  return type == VoxelType::kComplex64 ? 8 : type == VoxelType::kFloat32 ? 4 : 2;
}

}  // namespace stillvox::kernels::volume

#endif  // STILLVOX_KERNELS_VOLUME_VOXEL_TYPE_H_
