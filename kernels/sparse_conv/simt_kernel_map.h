// How the coordinate steps run on the GPU.
#ifndef STILLVOX_KERNELS_SPARSE_CONV_SIMT_KERNEL_MAP_H_
#define STILLVOX_KERNELS_SPARSE_CONV_SIMT_KERNEL_MAP_H_

#include <cstddef>
#include <cstdint>

#include "kernels/sparse_conv/sparse_conv.h"

namespace stillvox::kernels::sparse {

// Queues step(i) for each i below `count`, for a step of coordinate_steps.h.
template <typename Step>
void RunOnGpu(const Step& step, int64_t count, CUstream_st* stream);

size_t SortUniqueWorkspaceBytesOnGpu(int64_t count);

// Sorts `candidates`, and copies one of each to `outputs`.
void SortUniqueOnGpu(std::span<SparseCoordinate> candidates, SparseCoordinate* outputs,
                     int64_t* output_rows, void* workspace, CUstream_st* stream);

// Whether the launches since the last check were accepted.
Status GpuStatus();

}  // namespace stillvox::kernels::sparse

#endif  // STILLVOX_KERNELS_SPARSE_CONV_SIMT_KERNEL_MAP_H_
