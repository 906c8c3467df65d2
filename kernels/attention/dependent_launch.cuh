// Programmatic dependent launch, which lets a kernel start before the previous one in its stream
// has ended. It needs sm_90.
#ifndef STILLVOX_KERNELS_ATTENTION_DEPENDENT_LAUNCH_CUH_
#define STILLVOX_KERNELS_ATTENTION_DEPENDENT_LAUNCH_CUH_

#include "kernels/common/launch.cuh"

namespace stillvox::kernels::attention {

// As gpu::Launch. If `overlap`, the kernel must execute griddepcontrol.wait before it reads what
// the previous kernel writes, and in any case before it ends.
template <typename... Parameters, typename... Arguments>
void LaunchDependentIf(bool overlap, void (*kernel)(Parameters...), const gpu::Grid& grid,
                       cudaStream_t stream, const Arguments&... arguments) {
  if (grid.shared_bytes > 48 * 1024) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         gpu::SharedBytesLimit());
  }
  cudaLaunchAttribute attribute = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      grid.blocks, dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
      stream,      &attribute,         overlap ? 1U : 0U};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_DEPENDENT_LAUNCH_CUH_
