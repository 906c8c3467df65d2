// cp.async: asynchronous copies from global to shared memory, one thread each. sm_80 and later.
#ifndef STILLVOX_KERNELS_PTX_CP_ASYNC_CUH_
#define STILLVOX_KERNELS_PTX_CP_ASYNC_CUH_

#include <cstdint>

#include "kernels/ptx/ld_st.cuh"

namespace stillvox::kernels::ptx {

// Copies 16 bytes past L1 if `predicate`. Unless `valid`, it reads nothing and writes zeros.
__device__ __forceinline__ void cp_async_cg_16_if(bool predicate, void* target, const void* source,
                                                  bool valid) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::
          "r"(cvta_to_shared(target)),
      "l"(source), "r"(valid ? 16 : 0), "r"(int{predicate})
      : "memory");
}

__device__ __forceinline__ void cp_async_cg_16(void* target, const void* source, bool valid) {
  cp_async_cg_16_if(true, target, source, valid);
}

__device__ __forceinline__ void cp_async_ca_8(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(cvta_to_shared(target)), "l"(source)
               : "memory");
}

// `target` is an address in shared memory, and `policy` comes from createpolicy.
__device__ __forceinline__ void cp_async_cg_16_l2_cache_hint(uint32_t target, const void* source,
                                                             uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(target),
               "l"(source), "l"(policy)
               : "memory");
}

__device__ __forceinline__ uint64_t createpolicy_l2_evict_normal() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint64_t createpolicy_l2_evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void cp_async_commit_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but the newest kPending of this thread's groups.
template <int kPending = 0>
__device__ __forceinline__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace stillvox::kernels::ptx

#endif  // STILLVOX_KERNELS_PTX_CP_ASYNC_CUH_
