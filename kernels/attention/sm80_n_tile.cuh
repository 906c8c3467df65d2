// One N tile of the sm80 kernels: 16 columns of the score matrix, whose operands are in shared
// memory, and the GEMMs of a warp's patches with them.
#ifndef STILLVOX_KERNELS_ATTENTION_SM80_N_TILE_CUH_
#define STILLVOX_KERNELS_ATTENTION_SM80_N_TILE_CUH_

#include <cstdint>

#include "kernels/attention/sm80_plan.h"
#include "kernels/common/fragment.cuh"
#include "kernels/ptx/mma.cuh"

namespace stillvox::kernels::attention {

using gpu::AccumFragment;
using gpu::OperandFragment;

// A lane's part of an NTileTable.
struct NTileEntry {
  uint4 bias_offsets;
  uint32_t ldmatrix_rows;
  uint2 columns;
};

// A column has two operands in shared memory: k and v if it is a key, q and dO if it is a query.
enum class Operand { kKOrQ, kVOrDo };

template <typename T, int kHeadSize, int kPatches>
class NTile {
 public:
  static constexpr int kHeadFragments = kHeadSize / 16;

  __device__ __forceinline__ NTile(const char* stage, const NTileEntry& entry)
      : stage_(stage),
        ldmatrix_rows_(entry.ldmatrix_rows),
        columns_{entry.columns.x, entry.columns.y} {
    const uint4& words = entry.bias_offsets;
    const uint32_t pairs[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int e = 0; e < 8; ++e) bias_offset[e] = HalfOf(pairs[e / 2], e % 2);
  }

  // Initialises the score accumulators with the bias. `planes` has each patch's plane of the table.
  __device__ __forceinline__ void LoadBias(AccumFragment (&scores)[kPatches],
                                           const char* const (&planes)[kPatches]) const {
#pragma unroll
    for (int p = 0; p < kPatches; ++p) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        scores[p].at[e] = *reinterpret_cast<const float*>(planes[p] + bias_offset[e]);
      }
    }
  }

  // scores[row, column] += dot(a[row], b[column]): Q K^T, or dO V^T, or their transposes.
  __device__ __forceinline__ void GemmQK(AccumFragment (&scores)[kPatches],
                                         const OperandFragment (&a)[kPatches][kHeadFragments],
                                         Operand operand) const {
#pragma unroll
    for (int i = 0; i < kHeadFragments; ++i) {
      const OperandFragment b = Load<false>(operand, i);
#pragma unroll
      for (int p = 0; p < kPatches; ++p) gpu::Mma16x16<T>(scores[p], a[p][i], b);
    }
  }

  // acc[row] += probs[row, column] * b[column]: P V, or a backward GEMM of the same form.
  __device__ __forceinline__ void GemmPV(AccumFragment (&acc)[kPatches][kHeadFragments],
                                         const AccumFragment (&probs)[kPatches],
                                         Operand operand) const {
    OperandFragment packed[kPatches];
#pragma unroll
    for (int p = 0; p < kPatches; ++p) packed[p] = gpu::Pack<T>(probs[p]);
#pragma unroll
    for (int i = 0; i < kHeadFragments; ++i) {
      const OperandFragment b = Load<true>(operand, i);
#pragma unroll
      for (int p = 0; p < kPatches; ++p) gpu::Mma16x16<T>(acc[p][i], packed[p], b);
    }
  }

  // What follows the two operands of the lane's column `slot`: its SoftmaxStats, or its mask byte.
  template <typename Stats>
  __device__ __forceinline__ Stats StatsOf(int slot) const {
    return *reinterpret_cast<const Stats*>(stage_ + 16 * HalfOf(columns_[slot / 2], slot % 2) +
                                           4 * kHeadSize);
  }

  int bias_offset[8];

 private:
  __device__ __forceinline__ static int HalfOf(uint32_t word, int half) {
    return half == 0 ? word & 0xffff : word >> 16;
  }

  template <bool kTransposed>
  __device__ __forceinline__ OperandFragment Load(Operand operand, int i) const {
    OperandFragment fragment;
    ptx::ldmatrix_x4<kTransposed>(fragment.pair,
                                  stage_ + 16 * HalfOf(ldmatrix_rows_, kTransposed) + 32 * i +
                                      (operand == Operand::kVOrDo ? 2 * kHeadSize : 0));
    return fragment;
  }

  const char* stage_;
  uint32_t ldmatrix_rows_;
  uint32_t columns_[2];
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM80_N_TILE_CUH_
