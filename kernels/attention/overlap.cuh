// Lets a kernel start before the one ahead of it in the stream has ended. It needs sm_90.
#ifndef STILLVOX_KERNELS_ATTENTION_OVERLAP_CUH_
#define STILLVOX_KERNELS_ATTENTION_OVERLAP_CUH_

#include "kernels/common/launch.cuh"

namespace stillvox::kernels::attention {

// The next kernel may start once a thread of every block has called this.
__device__ __forceinline__ void LetNextKernelStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ void WaitForPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// As gpu::Launch. If `early`, the kernel must wait for the previous one before it reads what that
// writes, and in any case before it ends.
template <typename... Parameters, typename... Arguments>
void LaunchEarlyIf(bool early, void (*kernel)(Parameters...), const gpu::Grid& grid,
                   cudaStream_t stream, const Arguments&... arguments) {
  if (grid.shared_bytes > 48 * 1024) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         gpu::SharedBytesLimit());
  }
  cudaLaunchAttribute attribute = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      grid.blocks, dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
      stream,      &attribute,         early ? 1U : 0U};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_OVERLAP_CUH_
