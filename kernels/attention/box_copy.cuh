// Hopper's copy engine, which brings a box of one plane into shared memory, and the barriers that
// say when a box has arrived and when it may be replaced.
#ifndef STILLVOX_KERNELS_ATTENTION_BOX_COPY_CUH_
#define STILLVOX_KERNELS_ATTENTION_BOX_COPY_CUH_

#include <cuda.h>

#include <cstdint>

#include "kernels/attention/attention.h"

namespace stillvox::kernels::attention {

// An array as the copy engine sees it. That has five axes, so items and heads share the last.
struct BoxArray {
  CUtensorMap map;
  int item_step;
  int head_step;
};

// For boxes of `lines` x `width` voxels, with zeros outside the volume. Each returns false if the
// copy engine cannot follow the array's strides.
bool DescribeRows(const AttentionSpec& spec, const HeadArray<const void*>& array, int lines,
                  int width, BoxArray& described);
// `scalars` is a contiguous (batch, heads, z, y, pitch) array of 8-byte values, of which the first
// `used` in a line count.
bool DescribeScalars(const AttentionSpec& spec, const void* scalars, int used, int pitch, int lines,
                     int width, BoxArray& described);

// An mbarrier, by its address in shared memory.
struct Barrier {
  __device__ __forceinline__ void Init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void Arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ __forceinline__ void ArriveAndExpect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the latest use with this parity.
  __device__ __forceinline__ void Wait(int parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }

  uint32_t address;
};

// Orders this thread's writes to shared memory before what the copy engine and wgmma do there.
__device__ __forceinline__ void PublishWrites() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Whether this is the one lane that a whole warp picks. The compiler knows that it is alone.
__device__ __forceinline__ bool IsElected() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// The pointer for an address in shared memory.
__device__ __forceinline__ const char* At(uint32_t address) {
  return static_cast<const char*>(__cvta_shared_to_generic(address));
}

// Starts to read the box with this corner, and counts its bytes on `barrier`.
__device__ __forceinline__ void LoadBox(uint32_t target, const CUtensorMap& map, const int (&at)[5],
                                        Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(target),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier.address)
      : "memory");
}

// Starts to write a box, less what is outside the volume.
__device__ __forceinline__ void StoreBox(uint32_t source, const CUtensorMap& map,
                                         const int (&at)[5]) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];"
      "cp.async.bulk.commit_group;" ::"r"(source),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

// Waits until this thread's boxes have been read from shared memory.
__device__ __forceinline__ void WaitForStores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// The reverse of gpu::LoadMatrices.
__device__ __forceinline__ void StoreMatrices(uint32_t row, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_BOX_COPY_CUH_
