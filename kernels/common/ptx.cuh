// Thin names for the PTX that the tensor-core kernels use. All of it needs only sm_80.
#ifndef STILLVOX_KERNELS_COMMON_PTX_CUH_
#define STILLVOX_KERNELS_COMMON_PTX_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace stillvox::kernels::gpu {

__device__ __forceinline__ char* DynamicShared() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return dynamic_shared;
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A value that is the same in every lane, moved to a register that the warp shares. An address
// there costs a lane no register, and no addition when it adds its own offset.
__device__ __forceinline__ int Uniform(int value) { return __reduce_max_sync(0xffffffffU, value); }

__device__ __forceinline__ char* Uniform(const char* shared) {
  return static_cast<char*>(__cvta_shared_to_generic(Uniform(SharedAddress(shared))));
}

// If `wanted`, starts a copy of 16 bytes from global to shared memory, or of zeros if not `live`.
__device__ __forceinline__ void CopyAsync16If(bool wanted, void* target, const void* source,
                                              bool live) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::
          "r"(SharedAddress(target)),
      "l"(source), "r"(live ? 16 : 0), "r"(int{wanted})
      : "memory");
}

__device__ __forceinline__ void CopyAsync16(void* target, const void* source, bool live) {
  CopyAsync16If(true, target, source, live);
}

__device__ __forceinline__ void CopyAsync8(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(SharedAddress(target)), "l"(source)
               : "memory");
}

__device__ __forceinline__ void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but the newest kPending of this thread's groups.
template <int kPending = 0>
__device__ __forceinline__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8x8 matrices of 16-bit values. Lane i points at row i % 8 of matrix i / 8, and gets
// elements 2 * (i % 4) and the next of row i / 4 (of column i / 4, if transposed) of each.
template <bool kTransposed>
__device__ __forceinline__ void LoadMatrices(uint32_t (&r)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  }
}

// c (16x8) += a (16x16) * b (16x8)
template <typename T>
__device__ __forceinline__ void Mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define STILLVOX_MMA(type)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    STILLVOX_MMA("f16");
  } else {
    STILLVOX_MMA("bf16");
  }
#undef STILLVOX_MMA
}

// Rounds two values to T and puts the first in the low half.
template <typename T>
__device__ __forceinline__ uint32_t PackPair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// 2^x to 22 bits in one instruction.
__device__ __forceinline__ float Exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

}  // namespace stillvox::kernels::gpu

#endif  // STILLVOX_KERNELS_COMMON_PTX_CUH_
