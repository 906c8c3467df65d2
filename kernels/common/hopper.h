// Whether to take the paths that only a Hopper GPU has.
#ifndef STILLVOX_KERNELS_COMMON_HOPPER_H_
#define STILLVOX_KERNELS_COMMON_HOPPER_H_

namespace stillvox::kernels {

// True if the current CUDA device runs this build's sm_90a code, unless the environment has
// STILLVOX_HOPPER=off, which selects what every other card runs.
bool UseHopper();

}  // namespace stillvox::kernels

#endif  // STILLVOX_KERNELS_COMMON_HOPPER_H_
