// 16x16 MMA fragments: matrices that are spread over the registers of a warp.
//
// A lane holds four pairs of neighbouring elements. Pair p is in row lane / 4 + 8 * (p % 2), at
// column 2 * (lane % 4) + 8 * (p / 2). The four lanes that share rows are a quad. This is the A
// operand of mma.m16n8k16, and also two of its accumulators side by side, so the result of one GEMM
// can be the A operand of the next without leaving the registers.
#ifndef STILLVOX_KERNELS_COMMON_FRAGMENT_CUH_
#define STILLVOX_KERNELS_COMMON_FRAGMENT_CUH_

#include <cstdint>

#include "kernels/common/types.h"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/mma.cuh"

namespace stillvox::kernels::gpu {

// Calls `function` with a value of the C++ type that stores `type`, which must have 16 bits.
template <typename Function>
void With16BitType(DataType type, Function&& function) {
  type == DataType::kFloat16 ? function(__half{}) : function(__nv_bfloat16{});
}

// 16-bit values, a pair to a register.
struct OperandFragment {
  uint32_t pair[4];
};

// Element e belongs to pair e / 2.
struct AccumFragment {
  float at[8];
};

// Which of a lane's two rows, and which of its four columns, element e is in.
__device__ constexpr int RowHalfOf(int e) { return e / 2 % 2; }
__device__ constexpr int ColumnSlotOf(int e) { return e / 4 * 2 + e % 2; }

__device__ __forceinline__ int FragmentRow(int half) { return LaneIndex() / 4 + 8 * half; }
__device__ __forceinline__ int FragmentColumn(int slot) {
  return 2 * (LaneIndex() % 4) + 8 * (slot / 2) + slot % 2;
}

// The row, and the 16-byte vector within it, whose address a lane gives to ldmatrix.x4. LdmatrixA
// takes the four 8x8 matrices of a fragment in column-major order, and LdmatrixB in row-major
// order.
struct LdmatrixA {
  __device__ static int row() { return LaneIndex() % 16; }
  __device__ static int vector() { return LaneIndex() / 16; }
};
struct LdmatrixB {
  __device__ static int row() { return LaneIndex() % 8 + LaneIndex() / 16 * 8; }
  __device__ static int vector() { return LaneIndex() / 8 % 2; }
};

// c += a * b, as two mma.m16n8k16. From a row-major matrix in shared memory, `a` is loaded with
// LdmatrixA, or with a transposing LdmatrixB for its transpose. `b` is loaded with a transposing
// LdmatrixA, or with LdmatrixB for its transpose.
template <typename T>
__device__ __forceinline__ void Mma16x16(AccumFragment& c, const OperandFragment& a,
                                         const OperandFragment& b) {
  ptx::mma_m16n8k16<T>(c.at, a.pair, b.pair[0], b.pair[1]);
  ptx::mma_m16n8k16<T>(c.at + 4, a.pair, b.pair[2], b.pair[3]);
}

template <typename T>
__device__ __forceinline__ OperandFragment Pack(const AccumFragment& fragment) {
  OperandFragment packed;
#pragma unroll
  for (int p = 0; p < 4; ++p)
    packed.pair[p] = ptx::cvt_rn_x2<T>(fragment.at[2 * p], fragment.at[2 * p + 1]);
  return packed;
}

template <typename T>
__device__ __forceinline__ T ElementOf(const OperandFragment& fragment, int e) {
  const auto bits = static_cast<uint16_t>(fragment.pair[e / 2] >> (16 * (e % 2)));
  if constexpr (std::is_same_v<T, __half>) {
    return __ushort_as_half(bits);
  } else {
    return __ushort_as_bfloat16(bits);
  }
}

__device__ __forceinline__ float QuadSum(float value) {
  value += __shfl_xor_sync(kFullMask, value, 1);
  return value + __shfl_xor_sync(kFullMask, value, 2);
}

__device__ __forceinline__ float QuadMax(float value) {
  value = fmaxf(value, __shfl_xor_sync(kFullMask, value, 1));
  return fmaxf(value, __shfl_xor_sync(kFullMask, value, 2));
}

// Exchanges pair p of a quad's lane i with pair i of its lane p. That converts between the MMA
// layout and one in which each lane holds a 16-byte vector, so that global accesses need no trip
// through shared memory.
__device__ __forceinline__ void TransposeQuad(OperandFragment& fragment) {
#pragma unroll
  for (int bit = 1; bit <= 2; ++bit) {
    const bool upper = (LaneIndex() & bit) != 0;
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      if ((p & bit) != 0) continue;
      uint32_t& low = fragment.pair[p];
      uint32_t& high = fragment.pair[p | bit];
      const uint32_t received = __shfl_xor_sync(kFullMask, upper ? low : high, bit);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
}

// The row, and the vector within it, that a lane holds after TransposeQuad.
struct VectorLane {
  __device__ static int half() { return LaneIndex() % 2; }
  __device__ static int row() { return FragmentRow(half()); }
  __device__ static int vector() { return LaneIndex() / 2 % 2; }
};

// Reads kCount fragments side by side from global memory, 16 bytes a lane. `row` is the start of
// row VectorLane::row, whose columns from `width` on count as zeros. They need TransposeQuad before
// an MMA.
template <typename T, int kCount>
__device__ __forceinline__ void LoadFragments(OperandFragment (&fragments)[kCount], const T* row,
                                              int width) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int column = 16 * i + 8 * VectorLane::vector();
    const uint4 loaded =
        column < width ? __ldg(reinterpret_cast<const uint4*>(row + column)) : uint4{};
    fragments[i] = {{loaded.x, loaded.y, loaded.z, loaded.w}};
  }
}

template <int kRows, int kCount>
__device__ __forceinline__ void TransposeQuads(OperandFragment (&fragments)[kRows][kCount]) {
#pragma unroll
  for (int i = 0; i < kRows * kCount; ++i) TransposeQuad(fragments[i / kCount][i % kCount]);
}

// Rounds accumulators to T and writes their first `width` columns, with `row` as in LoadFragments.
template <typename T, int kCount>
__device__ __forceinline__ void StoreFragments(const AccumFragment (&fragments)[kCount], T* row,
                                               int width) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    OperandFragment packed = Pack<T>(fragments[i]);
    TransposeQuad(packed);
    const int column = 16 * i + 8 * VectorLane::vector();
    if (column < width) {
      *reinterpret_cast<uint4*>(row + column) = {packed.pair[0], packed.pair[1], packed.pair[2],
                                                 packed.pair[3]};
    }
  }
}

// Multiplies a lane's first row by `first` and its second by `second`.
template <int kCount>
__device__ __forceinline__ void ScaleRows(AccumFragment (&fragments)[kCount], float first,
                                          float second) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int e = 0; e < 8; ++e) fragments[i].at[e] *= RowHalfOf(e) == 0 ? first : second;
  }
}

}  // namespace stillvox::kernels::gpu

#endif  // STILLVOX_KERNELS_COMMON_FRAGMENT_CUH_
