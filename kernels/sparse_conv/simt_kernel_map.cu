#include <algorithm>
#include <cub/device/device_merge_sort.cuh>
#include <cub/device/device_select.cuh>

#include "kernels/common/launch.cuh"
#include "kernels/sparse_conv/coordinate_steps.h"
#include "kernels/sparse_conv/simt_kernel_map.h"

namespace stillvox::kernels::sparse {
namespace {

template <typename Step>
__global__ void StepKernel(const __grid_constant__ Step step, int64_t count) {
  gpu::ForEachIndex(count, step);
}

// With a null workspace, each of these only sets `bytes`.
void Sort(void* workspace, size_t& bytes, SparseCoordinate* keys, int count, cudaStream_t stream) {
  cub::DeviceMergeSort::SortKeys(workspace, bytes, keys, count, CoordinateOrder(), stream);
}

void Unique(void* workspace, size_t& bytes, const SparseCoordinate* keys, int count,
            SparseCoordinate* outputs, int64_t* output_rows, cudaStream_t stream) {
  cub::DeviceSelect::Unique(workspace, bytes, keys, outputs, output_rows, count, stream);
}

}  // namespace

template <typename Step>
void RunOnGpu(const Step& step, int64_t count, cudaStream_t stream) {
  gpu::Launch(StepKernel<Step>, gpu::GridFor(count), stream, step, count);
}

template void RunOnGpu(const Fill<int32_t>&, int64_t, cudaStream_t);
template void RunOnGpu(const Fill<int64_t>&, int64_t, cudaStream_t);
template void RunOnGpu(const Fill<CoordinateFaults>&, int64_t, cudaStream_t);
template void RunOnGpu(const InsertRow&, int64_t, cudaStream_t);
template void RunOnGpu(const LinkRows&, int64_t, cudaStream_t);
template void RunOnGpu(const FindLowest&, int64_t, cudaStream_t);
template void RunOnGpu(const ProposeOutput&, int64_t, cudaStream_t);
template void RunOnGpu(const DropNoItem&, int64_t, cudaStream_t);

size_t SortUniqueWorkspaceBytesOnGpu(int64_t count) {
  size_t sort_bytes = 0;
  size_t unique_bytes = 0;
  Sort(nullptr, sort_bytes, nullptr, count, nullptr);
  Unique(nullptr, unique_bytes, nullptr, count, nullptr, nullptr, nullptr);
  return std::max(sort_bytes, unique_bytes);
}

void SortUniqueOnGpu(std::span<SparseCoordinate> candidates, SparseCoordinate* outputs,
                     int64_t* output_rows, void* workspace, cudaStream_t stream) {
  size_t bytes = SortUniqueWorkspaceBytesOnGpu(candidates.size());
  Sort(workspace, bytes, candidates.data(), candidates.size(), stream);
  Unique(workspace, bytes, candidates.data(), candidates.size(), outputs, output_rows, stream);
}

Status GpuStatus() { return gpu::LaunchStatus("sparse convolution"); }

}  // namespace stillvox::kernels::sparse
