// The passes that take one launch. Each is given the tiling that has accepted the problem.
#ifndef STILLVOX_KERNELS_GROUP_NORM_ONE_LAUNCH_CUH_
#define STILLVOX_KERNELS_GROUP_NORM_ONE_LAUNCH_CUH_

#include <algorithm>
#include <optional>
#include <type_traits>

#include "kernels/common/launch.cuh"
#include "kernels/group_norm/group_norm.h"
#include "kernels/group_norm/pieces.h"

namespace stillvox::kernels::group_norm {

inline Card CurrentCard() {
  return {gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount), gpu::SharedBytesLimit(),
          gpu::DeviceAttribute(cudaDevAttrL2CacheSize),
          gpu::DeviceAttribute(cudaDevAttrCooperativeLaunch) != 0};
}

// Of the tilings that may sum a tensor of this shape, with or without a mask, the one with the most
// partial results.
inline Tiling FinestTiling(GroupNormProblem problem) {
  problem.mask = nullptr;
  const Tiling general = SumTiling(problem);
  const Tiling resident = ResidentTiling(problem, CurrentCard()).value_or(general);
  return resident.chunks > general.chunks ? resident : general;
}

// Launches up to `most.blocks`, which may wait for one another: the driver starts them only when
// all fit on the card, whatever other streams are running. The kernel's fixed shared memory is at
// most `fixed_bytes`.
template <typename... Parameters>
void LaunchTogether(void (*kernel)(Parameters...), const gpu::Grid& most, int fixed_bytes,
                    cudaStream_t stream, std::type_identity_t<Parameters>... arguments) {
  const Card card = CurrentCard();
  // The limit belongs to the kernel, so a smaller one could undercut another thread's launch.
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       card.shared_bytes - fixed_bytes);
  int each = 0;
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, most.threads, most.shared_bytes);
  void* pointers[] = {&arguments...};
  cudaLaunchCooperativeKernel(kernel, std::min<unsigned>(most.blocks.x, each * card.processors),
                              most.threads, pointers, most.shared_bytes, stream);
}

// With GroupTiling.
Status ForwardSmallGroups(const GroupNormProblem& problem, const Tiling& tiling,
                          const GroupNormOutputs& outputs, CUstream_st* stream);

// With PackedGroupTiling.
Status ForwardSmallPacked(const GroupNormProblem& problem, const Tiling& tiling,
                          const GroupNormOutputs& outputs, CUstream_st* stream);
// The workspace holds an AffineGradient for each channel of each item.
Status BackwardSmallGroups(const GroupNormProblem& problem, const Tiling& tiling,
                           const GroupNormGradients& gradients, void* workspace,
                           CUstream_st* stream);

// With ResidentTiling.
Status ForwardResident(const GroupNormProblem& problem, const Tiling& tiling,
                       const GroupNormOutputs& outputs, void* workspace, CUstream_st* stream);
Status BackwardResident(const GroupNormProblem& problem, const Tiling& tiling,
                        const GroupNormGradients& gradients, void* workspace, CUstream_st* stream);

}  // namespace stillvox::kernels::group_norm

#endif  // STILLVOX_KERNELS_GROUP_NORM_ONE_LAUNCH_CUH_
