// Empty asm statements. They emit no instruction, but the compiler must assume that they read and
// change their operand, and so cannot move a use of it across them.
#ifndef STILLVOX_KERNELS_PTX_COMPILER_FENCE_CUH_
#define STILLVOX_KERNELS_PTX_COMPILER_FENCE_CUH_

#include <cstdint>

namespace stillvox::kernels::ptx {

// As CUTLASS's warpgroup_fence_operand, this keeps accesses to a register out of the time in which
// an asynchronous wgmma uses it.
__device__ __forceinline__ void fence_operand(float& value) { asm volatile("" : "+f"(value)); }
__device__ __forceinline__ void fence_operand(uint32_t& value) { asm volatile("" : "+r"(value)); }

// Also keeps loads and stores from moving across this point.
template <int kCount>
__device__ __forceinline__ void fence_operands_and_memory(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

// Returns `value`. What is computed from the result cannot be hoisted out of a loop or a rare
// branch, where it would occupy a register all the time.
__device__ __forceinline__ unsigned opaque(unsigned value) {
  fence_operand(value);
  return value;
}

}  // namespace stillvox::kernels::ptx

#endif  // STILLVOX_KERNELS_PTX_COMPILER_FENCE_CUH_
