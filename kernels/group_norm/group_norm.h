// Group normalisation, fused with what surrounds it in a diffusion UNet:
//
//   y = act(((x + pre[n,c] - mean) * rstd * weight[c] + bias[c]) * (1 + scale[n,c]) + shift[n,c])
//
// The mean and rstd = 1 / sqrt(variance + eps) are those of x + pre over one item's group. A group
// has ceil(channels / groups) channels, so the last may be shorter. Results are the same bits on
// every run, and an item's do not depend on the other items. Calls are thread-safe.
#ifndef STILLVOX_KERNELS_GROUP_NORM_GROUP_NORM_H_
#define STILLVOX_KERNELS_GROUP_NORM_GROUP_NORM_H_

#include <cstddef>
#include <cstdint>

#include "kernels/common/types.h"

namespace stillvox::kernels {

// One value a channel, of any type. It is absent if `data` is null.
struct ChannelVector {
  const void* data = nullptr;
  DataType type = DataType::kFloat32;
  // Elements from one item's values to the next item's; 0 if the items share them.
  int64_t item_stride = 0;
};

struct GroupNormProblem {
  DataType type = DataType::kFloat32;
  // x is packed as (items, voxels, channels) if true, and as (items, channels, voxels) if not.
  bool channels_last = false;
  int64_t items = 0;
  int64_t channels = 0;
  // The product of the spatial extents.
  int64_t voxels = 0;
  int64_t groups = 1;
  double eps = 1e-5;
  bool silu = true;

  // On CUDA, x and the arrays like it are aligned to 16 bytes.
  const void* x = nullptr;
  // Optional, (items, voxels). Where it is 0, x is ignored and the outputs are 0.
  const uint8_t* mask = nullptr;
  ChannelVector pre, weight, bias, scale, shift;
};

// Statistics and parameter gradients are float64 if x is, and float32 otherwise.
struct GroupNormOutputs {
  // Like x, and may be x.
  void* y = nullptr;
  // (items, groups), each optional. Both are 0 for an item with no live voxel.
  void* mean = nullptr;
  void* variance = nullptr;
};

struct GroupNormGradients {
  // Read: the gradient of y, like x, and the forward pass's statistics.
  const void* y = nullptr;
  const void* mean = nullptr;
  const void* variance = nullptr;
  // Written: like x, and may be the gradient of y.
  void* x = nullptr;
  // Written, each optional: (items, channels).
  void* pre = nullptr;
  void* scale = nullptr;
  void* shift = nullptr;
  // Written, each optional: (channels), summed over the items.
  void* weight = nullptr;
  void* bias = nullptr;
  // Whether the gradients of (pre, scale, shift), and of (weight, bias), have x's type instead.
  bool narrow_per_item = false;
  bool narrow_shared = false;
};

// Checks the extents and options; the pointers are not looked at.
Status CheckGroupNorm(const GroupNormProblem& problem);

// Scratch memory for either pass of a valid problem on the current device, to be aligned to 16
// bytes. 0 on the CPU.
size_t GroupNormWorkspaceBytes(const GroupNormProblem& problem, Executor executor);

Status GroupNormForward(const GroupNormProblem& problem, const GroupNormOutputs& outputs,
                        void* workspace, Executor executor);

Status GroupNormBackward(const GroupNormProblem& problem, const GroupNormGradients& gradients,
                         void* workspace, Executor executor);

}  // namespace stillvox::kernels

#endif  // STILLVOX_KERNELS_GROUP_NORM_GROUP_NORM_H_
