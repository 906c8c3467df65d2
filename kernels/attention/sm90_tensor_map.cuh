// The TMA tensor maps of the sm90 kernels. A box is a rectangle of voxels in one plane of one head.
#ifndef STILLVOX_KERNELS_ATTENTION_SM90_TENSOR_MAP_CUH_
#define STILLVOX_KERNELS_ATTENTION_SM90_TENSOR_MAP_CUH_

#include <cuda.h>

#include <cstdint>

#include "kernels/attention/attention.h"

namespace stillvox::kernels::attention {

// A tensor map has at most five axes, so items and heads share the outermost: its coordinate is
// item * item_step + head * head_step.
struct TensorMap {
  CUtensorMap map;
  int item_step;
  int head_step;
};

// For boxes of `lines` x `width` voxels, swizzled by the size of a row, with zeros outside the
// volume. Both functions return false if TMA cannot follow the array's strides.
bool MakeHeadTensorMap(const AttentionSpec& spec, const HeadArray<const void*>& array, int lines,
                       int width, TensorMap& tensor);
// `stats` is a contiguous (batch, heads, z, y, pitch) array of SoftmaxStats, of which the first
// `used` in each line are valid.
bool MakeStatsTensorMap(const AttentionSpec& spec, const void* stats, int used, int pitch,
                        int lines, int width, TensorMap& tensor);

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM90_TENSOR_MAP_CUH_
