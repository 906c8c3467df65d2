// TMA: copies of a box of a 5D tensor between global and shared memory. sm_90 and later.
#ifndef STILLVOX_KERNELS_PTX_TMA_CUH_
#define STILLVOX_KERNELS_PTX_TMA_CUH_

#include <cuda.h>

#include <cstdint>

namespace stillvox::kernels::ptx {

// Starts to load the box whose corner is `at`, and counts its bytes on `mbarrier`. Elements out of
// bounds arrive as zeros.
__device__ __forceinline__ void cp_async_bulk_tensor_5d_load(uint32_t target,
                                                             const CUtensorMap& map,
                                                             const int (&at)[5],
                                                             uint32_t mbarrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(target),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(mbarrier)
      : "memory");
}

// Starts to store a box. Elements out of bounds are dropped.
__device__ __forceinline__ void cp_async_bulk_tensor_5d_store(uint32_t source,
                                                              const CUtensorMap& map,
                                                              const int (&at)[5]) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];" ::
          "r"(source),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

__device__ __forceinline__ void cp_async_bulk_commit_group() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all of this thread's committed stores have read their source in shared memory.
__device__ __forceinline__ void cp_async_bulk_wait_group_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace stillvox::kernels::ptx

#endif  // STILLVOX_KERNELS_PTX_TMA_CUH_
