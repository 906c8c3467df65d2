// A batch's live bricks, as the levels of a UNet see them.
#ifndef STILLVOX_SERVER_MODELS_LAYERS_BRICKS_H_
#define STILLVOX_SERVER_MODELS_LAYERS_BRICKS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

namespace stillvox {

// The bricks of the (n, c, z, y, x) batch `volumes`, as boolean (n, z, y, x) on its device.
// Undefined if there are none.
at::Tensor UploadBricks(std::span<const uint8_t> bricks, const at::Tensor& volumes);

// Which voxels are live at a level, where each has half the resolution of the one before. A voxel
// that is larger than a brick is live if any of its bricks is. Undefined if `bricks` is.
at::Tensor VoxelMask(const at::Tensor& bricks, int64_t level, at::IntArrayRef extent);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_LAYERS_BRICKS_H_
