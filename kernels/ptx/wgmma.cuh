// wgmma: asynchronous MMA by a warpgroup of four warps. It needs sm_90a.
//
// The shape is m64nNk16, with float accumulators of which each thread holds N / 2. Lane l of warp w
// has d[4j + 2h + e] at row 16w + 8h + l / 4 and column 8j + 2(l % 4) + e. As in CUTLASS, "ss"
// takes both operands from shared memory, and "rs" takes A from registers.
#ifndef STILLVOX_KERNELS_PTX_WGMMA_CUH_
#define STILLVOX_KERNELS_PTX_WGMMA_CUH_

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/ptx/ld_st.cuh"

namespace stillvox::kernels::ptx {

// The matrix descriptor of a K-major operand without swizzle. It is made of core matrices: 8 rows
// of 8 values in 128 consecutive bytes, which may start at any multiple of 16.
struct MatrixDescriptor {
  // The leading offset steps to the next core matrix along K, and the stride offset along M or N.
  __device__ __forceinline__ static MatrixDescriptor Make(const void* start,
                                                          int leading_byte_offset,
                                                          int stride_byte_offset) {
    return {(cvta_to_shared(start) >> 4 & 0x3fff) | (leading_byte_offset >> 4 << 16),
            static_cast<uint32_t>(stride_byte_offset >> 4)};
  }

  // The descriptor's bits, with its start address moved on by `bytes`.
  __device__ __forceinline__ uint64_t Advanced(int bytes) const {
    return uint64_t{high} << 32 | (low + (bytes >> 4));
  }

  uint32_t low;
  uint32_t high;
};

// The matrix descriptor of 128-byte rows in TMA's 128-byte swizzle, which start at `address` plus
// `offset`. Both of its byte offsets are 1024, the step from eight rows to the next eight.
__device__ __forceinline__ uint64_t matrix_descriptor_swizzle_128b(uint32_t address, int offset) {
  constexpr uint64_t kSwizzleAndStride = uint64_t{1} << 62 | uint64_t{64} << 32;
  return kSwizzleAndStride | (address / 16 + (64 << 16) + offset / 16);
}

// Comes between ordinary writes to registers and the wgmmas that use those registers.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the newest kPending groups.
template <int kPending = 0>
__device__ __forceinline__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#define STILLVOX_WGMMA(n, type) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " "
#define STILLVOX_D4(as, i) as(d[i]), as(d[i + 1]), as(d[i + 2]), as(d[i + 3])
#define STILLVOX_D12(as, i) STILLVOX_D4(as, i), STILLVOX_D4(as, i + 4), STILLVOX_D4(as, i + 8)
#define STILLVOX_D24(as, i) STILLVOX_D12(as, i), STILLVOX_D12(as, i + 12)
#define STILLVOX_D32(as, i) STILLVOX_D24(as, i), STILLVOX_D4(as, i + 24), STILLVOX_D4(as, i + 28)
#define STILLVOX_D56(as, i) STILLVOX_D32(as, i), STILLVOX_D24(as, i + 32)
#define STILLVOX_R12 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11"
#define STILLVOX_R24 STILLVOX_R12 ", %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23"
#define STILLVOX_R32 STILLVOX_R24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define STILLVOX_R40 STILLVOX_R32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define STILLVOX_R48 STILLVOX_R40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define STILLVOX_R56 STILLVOX_R48 ", %48, %49, %50, %51, %52, %53, %54, %55"

// d += A * B in float16, where `a` and `b` are the descriptors of K-major operands.
template <int kN>
__device__ __forceinline__ void wgmma_m64k16_ss(float (&d)[kN / 2], uint64_t a, uint64_t b) {
  static_assert(kN == 24 || kN == 48 || kN == 96);
  if constexpr (kN == 24) {
    asm volatile(STILLVOX_WGMMA(24, "f16") "{" STILLVOX_R12 "}, %12, %13, 1, 1, 1, 0, 0;"
                 : STILLVOX_D12("+f", 0)
                 : "l"(a), "l"(b));
  } else if constexpr (kN == 48) {
    asm volatile(STILLVOX_WGMMA(48, "f16") "{" STILLVOX_R24 "}, %24, %25, 1, 1, 1, 0, 0;"
                 : STILLVOX_D24("+f", 0)
                 : "l"(a), "l"(b));
  } else {
    asm volatile(STILLVOX_WGMMA(96, "f16") "{" STILLVOX_R48 "}, %48, %49, 1, 1, 1, 0, 0;"
                 : STILLVOX_D24("+f", 0), STILLVOX_D24("+f", 24)
                 : "l"(a), "l"(b));
  }
}

// The flags are spelt out in the text. As "n" operands they would count as uses of a constant, and
// the compiler may then set a register to it between two wgmmas, which makes ptxas serialise them.
#define STILLVOX_OPERANDS_64 "{" STILLVOX_R32 "}, {%32, %33, %34, %35}, %36, "
#define STILLVOX_OPERANDS_112 "{" STILLVOX_R56 "}, {%56, %57, %58, %59}, %60, "
#define STILLVOX_RS(n, count, type, as, scale_d, trans_b)                                     \
  if constexpr (kScaleD == scale_d && kTransB == trans_b)                                     \
  asm volatile(STILLVOX_WGMMA(n, type) STILLVOX_OPERANDS_##n #scale_d ", 1, 1, " #trans_b ";" \
               : STILLVOX_D##count(as, 0)                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define STILLVOX_RS_IF(condition, n, count, type) \
  if constexpr (kN == n && condition) {           \
    STILLVOX_RS(n, count, type, "=f", 0, 0);      \
    STILLVOX_RS(n, count, type, "=f", 0, 1);      \
    STILLVOX_RS(n, count, type, "+f", 1, 0);      \
    STILLVOX_RS(n, count, type, "+f", 1, 1);      \
  }

// d += A * B, or d = A * B without kScaleD. B is K-major, or N-major with kTransB. a[2k + h] is the
// pair at row 8h + l / 4 and column 8k + 2(l % 4) of the warp's 16 rows. d[i] must be a float&.
template <typename T, int kN, bool kScaleD = true, bool kTransB = false, typename Accumulators>
__device__ __forceinline__ void wgmma_m64k16_rs(Accumulators&& d, const uint32_t (&a)[4],
                                                uint64_t b) {
  static_assert(kN == 64 || kN == 112);
  constexpr bool kHalf = std::is_same_v<T, __half>;
  STILLVOX_RS_IF(kHalf, 64, 32, "f16")
  STILLVOX_RS_IF(!kHalf, 64, 32, "bf16")
  STILLVOX_RS_IF(kHalf, 112, 56, "f16")
  STILLVOX_RS_IF(!kHalf, 112, 56, "bf16")
}

#undef STILLVOX_WGMMA
#undef STILLVOX_D4
#undef STILLVOX_D12
#undef STILLVOX_D24
#undef STILLVOX_D32
#undef STILLVOX_D56
#undef STILLVOX_R12
#undef STILLVOX_R24
#undef STILLVOX_R32
#undef STILLVOX_R40
#undef STILLVOX_R48
#undef STILLVOX_R56
#undef STILLVOX_OPERANDS_64
#undef STILLVOX_OPERANDS_112
#undef STILLVOX_RS
#undef STILLVOX_RS_IF

}  // namespace stillvox::kernels::ptx

#endif  // STILLVOX_KERNELS_PTX_WGMMA_CUH_
