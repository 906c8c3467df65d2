#include "kernels/common/launch.cuh"
#include "kernels/convolution/passes.h"

namespace stillvox::kernels::convolution {
namespace {

__global__ void SimtConditionKernel(const __grid_constant__ Conditioning problem, int64_t count) {
  gpu::ForEachIndex(count, [&](int64_t i) { problem.Compute(i); });
}

}  // namespace

Status ConditionOnGpu(const Conditioning& problem, cudaStream_t stream) {
  const int64_t count = problem.items * problem.second.outputs;
  gpu::Launch(SimtConditionKernel, gpu::GridFor(count), stream, problem, count);
  return gpu::LaunchStatus("conditioning");
}

}  // namespace stillvox::kernels::convolution
