// Conversion between packed voxels and the floats that all arithmetic uses, on either side.
#ifndef STILLVOX_KERNELS_VOLUME_CONVERT_H_
#define STILLVOX_KERNELS_VOLUME_CONVERT_H_

#include <cfloat>
#include <cstddef>
#include <cstdint>

#include "kernels/common/types.h"
#include "kernels/volume/voxel_type.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace stillvox::kernels::volume {

#ifdef __CUDACC__
using Half = __half;
#else
using Half = _Float16;
#endif

STILLVOX_HOST_DEVICE bool IsFinite(float value) { return value >= -FLT_MAX && value <= FLT_MAX; }

// `part` is 0, or 1 for the imaginary one.
STILLVOX_HOST_DEVICE float Load(VoxelType type, const std::byte* voxels, int64_t index, int part) {
  switch (type) {
    case VoxelType::kInt16:
      return reinterpret_cast<const int16_t*>(voxels)[index];
    case VoxelType::kUint16:
      return reinterpret_cast<const uint16_t*>(voxels)[index];
    case VoxelType::kFloat16:
      return static_cast<float>(reinterpret_cast<const Half*>(voxels)[index]);
    default:
      return reinterpret_cast<const float*>(voxels)[index * Parts(type) + part];
  }
}

STILLVOX_HOST_DEVICE int32_t Round(float value, float low, float high) {
  // Adding 1.5 * 2^23 rounds to an integer, ties to even.
  constexpr float kRound = 12582912.0F;
  const float clamped = value < low ? low : value > high ? high : IsFinite(value) ? value : 0.0F;
  return static_cast<int32_t>((clamped + kRound) - kRound);
}

STILLVOX_HOST_DEVICE void Store(VoxelType type, std::byte* voxels, int64_t index, int part,
                                float value) {
  switch (type) {
    case VoxelType::kInt16:
      reinterpret_cast<int16_t*>(voxels)[index] = static_cast<int16_t>(Round(value, -32768, 32767));
      break;
    case VoxelType::kUint16:
      reinterpret_cast<uint16_t*>(voxels)[index] = static_cast<uint16_t>(Round(value, 0, 65535));
      break;
    case VoxelType::kFloat16:
      reinterpret_cast<Half*>(voxels)[index] = static_cast<Half>(value);
      break;
    default:
      reinterpret_cast<float*>(voxels)[index * Parts(type) + part] = value;
  }
}

}  // namespace stillvox::kernels::volume

#endif  // STILLVOX_KERNELS_VOLUME_CONVERT_H_
