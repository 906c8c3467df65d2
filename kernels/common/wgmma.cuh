// Hopper's warpgroup products on float16. Only code for sm_90a may call them.
#ifndef STILLVOX_KERNELS_COMMON_WGMMA_CUH_
#define STILLVOX_KERNELS_COMMON_WGMMA_CUH_

#include <cstdint>

#include "kernels/common/ptx.cuh"

namespace stillvox::kernels::gpu {

constexpr int kWarpgroup = 128;

// The same in every lane, and known to the compiler to be so.
__device__ __forceinline__ int WarpgroupIndex() {
  return __shfl_sync(0xffffffffU, threadIdx.x / kWarpgroup, 0);
}

// A barrier of one warpgroup's own.
__device__ __forceinline__ void SyncWarpgroup(int index) {
  asm volatile("bar.sync %0, 128;" ::"r"(index + 1) : "memory");
}

// An operand in shared memory, 16 values deep and not swizzled. It is made of cores: 8 rows of 8
// values, in 128 consecutive bytes that may start at any multiple of 16.
struct SharedMatrix {
  __device__ __forceinline__ static SharedMatrix At(const void* start, int deeper_core_bytes,
                                                    int lower_core_bytes) {
    return {(SharedAddress(start) >> 4 & 0x3fff) | (deeper_core_bytes >> 4 << 16),
            static_cast<uint32_t>(lower_core_bytes >> 4)};
  }

  __device__ __forceinline__ uint64_t Moved(int bytes) const {
    return uint64_t{high} << 32 | (low + (bytes >> 4));
  }

  uint32_t low;
  uint32_t high;
};

// Lets products see this thread's stores to shared memory, once a barrier has followed.
__device__ __forceinline__ void PublishShared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Keeps the compiler from moving work on `values` across this point.
template <int kCount>
__device__ __forceinline__ void Pin(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

__device__ __forceinline__ void BeginProducts() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void WaitForProducts() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// d (64 x n) += a (64 x 16) * b (n x 16) transposed, where a thread holds n / 2 values of d.
// Warp w's lane l has d[4j + 2h + e] at row 16w + 8h + l / 4 and column 8j + 2(l % 4) + e.
#define STILLVOX_SUMS4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define STILLVOX_SUMS12(i) STILLVOX_SUMS4(i), STILLVOX_SUMS4(i + 4), STILLVOX_SUMS4(i + 8)
#define STILLVOX_WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 "
#define STILLVOX_TO_11 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11"
#define STILLVOX_TO_23 STILLVOX_TO_11 ", %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23"
#define STILLVOX_TO_31 STILLVOX_TO_23 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define STILLVOX_TO_39 STILLVOX_TO_31 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define STILLVOX_TO_47 STILLVOX_TO_39 ", %40, %41, %42, %43, %44, %45, %46, %47"

__device__ __forceinline__ void Wgmma(float (&d)[12], uint64_t a, uint64_t b) {
  asm volatile(STILLVOX_WGMMA(24) "{" STILLVOX_TO_11 "}, %12, %13, 1, 1, 1, 0, 0;"
               : STILLVOX_SUMS12(0)
               : "l"(a), "l"(b));
}

__device__ __forceinline__ void Wgmma(float (&d)[24], uint64_t a, uint64_t b) {
  asm volatile(STILLVOX_WGMMA(48) "{" STILLVOX_TO_23 "}, %24, %25, 1, 1, 1, 0, 0;"
               : STILLVOX_SUMS12(0), STILLVOX_SUMS12(12)
               : "l"(a), "l"(b));
}

__device__ __forceinline__ void Wgmma(float (&d)[48], uint64_t a, uint64_t b) {
  asm volatile(STILLVOX_WGMMA(96) "{" STILLVOX_TO_47 "}, %48, %49, 1, 1, 1, 0, 0;"
               : STILLVOX_SUMS12(0), STILLVOX_SUMS12(12), STILLVOX_SUMS12(24), STILLVOX_SUMS12(36)
               : "l"(a), "l"(b));
}

// With `a` in registers: a[2k + h] is the pair at row 8h + l / 4 and depth 8k + 2(l % 4).
__device__ __forceinline__ void Wgmma(float (&d)[32], const uint32_t (&a)[4], uint64_t b) {
  asm volatile(STILLVOX_WGMMA(64) "{" STILLVOX_TO_31 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
               : STILLVOX_SUMS12(0), STILLVOX_SUMS12(12), STILLVOX_SUMS4(24), STILLVOX_SUMS4(28)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

#undef STILLVOX_SUMS4
#undef STILLVOX_SUMS12
#undef STILLVOX_WGMMA
#undef STILLVOX_TO_11
#undef STILLVOX_TO_23
#undef STILLVOX_TO_31
#undef STILLVOX_TO_39
#undef STILLVOX_TO_47

}  // namespace stillvox::kernels::gpu

#endif  // STILLVOX_KERNELS_COMMON_WGMMA_CUH_
