// What the GPU kernels do before and after their products.
#ifndef STILLVOX_KERNELS_CONVOLUTION_STAGES_CUH_
#define STILLVOX_KERNELS_CONVOLUTION_STAGES_CUH_

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/common/ptx.cuh"
#include "kernels/common/wgmma.cuh"
#include "kernels/convolution/moments.h"
#include "kernels/convolution/share.h"

namespace stillvox::kernels::convolution {

// Neighbouring channels of one voxel, which move in one access.
template <int kChannels>
struct alignas(2 * kChannels) Piece {
  __device__ __forceinline__ float2 Pair(int i) const {
    return __half22float2(reinterpret_cast<const __half2&>(pairs[i]));
  }

  uint32_t pairs[kChannels / 2];
};

// Zeros unless `live`.
template <int kChannels>
__device__ __forceinline__ Piece<kChannels> LoadPiece(const __half* source, bool live) {
  Piece<kChannels> piece = {};
  using Bits = std::conditional_t<kChannels == 8, uint4, uint2>;
  if (live) reinterpret_cast<Bits&>(piece) = __ldcg(reinterpret_cast<const Bits*>(source));
  return piece;
}

__device__ __forceinline__ void StartWeightCopy(char* shared, const void* weight, int bytes) {
  for (int at = 16 * threadIdx.x; at < bytes; at += 16 * blockDim.x) {
    gpu::CopyAsync16(shared + at, static_cast<const char*>(weight) + at, true);
  }
  gpu::CommitCopies();
}

__device__ __forceinline__ void FinishWeightCopy() {
  gpu::WaitForCopies();
  gpu::PublishShared();
  __syncthreads();
}

// A warpgroup puts an item's norm, times `factor`, in its own table.
__device__ __forceinline__ void FillNorm(const ConvolutionProblem& problem, int channels, int item,
                                         float factor, int group, Affine* table) {
  gpu::SyncWarpgroup(group);
  if (const int channel = threadIdx.x % gpu::kWarpgroup; channel < channels) {
    const Affine affine = AffineOf(problem.norm, channels, item, channel);
    table[channel] = {affine.gain * factor, affine.offset * factor};
  }
  gpu::SyncWarpgroup(group);
}

// Where a thread's results lie in a patch: two voxels, the second below the first.
struct Place {
  __device__ __forceinline__ static int y() { return threadIdx.x % gpu::kWarpgroup / 32 * 2; }
  __device__ __forceinline__ static int x() { return threadIdx.x % 32 / 4; }
  // Which quarter of a slice's channels it has.
  __device__ __forceinline__ static int quarter() { return threadIdx.x % 4; }
};

// Channel c of the voxel `h`, in a slice's sums.
__device__ __forceinline__ constexpr int SumIndex(int h, int c) {
  return c / 2 * 4 + 2 * h + c % 2;
}

// A warp's share of the moments of one slice, of which each lane stores kChannels.
//
// Floats are added only within a warp's 16 voxels of one patch, and integers from there on. So it
// makes no difference which worker computes a patch.
template <int kChannels>
class MomentSums {
 public:
  // A patch's sums in one lane: for each quad, the sum and then the squares.
  using Partial = float[kChannels / 2];

  __device__ __forceinline__ void Add(const Partial& partial) {
    float value;
    if constexpr (kChannels == 8) {
      value = Trade(Trade(partial[0], partial[2], 16), Trade(partial[1], partial[3], 16), 8);
    } else {
      value = Trade(partial[0], partial[1], 8);
      value += __shfl_xor_sync(0xffffffffU, value, 16);
    }
    value += __shfl_xor_sync(0xffffffffU, value, 4);
    total_ += PartOf(value, Bit(4));
  }

  // `slice` is an item's moments from the slice's first channel, and `voxels` the number that this
  // lane has stored. Starts again from zero.
  __device__ __forceinline__ void Flush(Moments* slice, int voxels) {
    voxels = __reduce_add_sync(0xffffffffU, voxels) / 4;
    if (kChannels == 8 || Bit(16) == 0) {
      Moments& moments = slice[Place::quarter() * (kChannels / kQuad) + Bit(16)];
      AddTo((Bit(8) == 0 ? moments.sum : moments.squares)[Bit(4)], total_);
      if (Bit(8) + Bit(4) == 0) AddTo(moments.voxels, voxels);
    }
    total_ = 0;
  }

 private:
  __device__ __forceinline__ static int Bit(int bit) { return (threadIdx.x & bit) != 0; }

  // Of two lanes, one gets the sum of both their `first`, and the one with `bit` of their `second`.
  __device__ __forceinline__ static float Trade(float first, float second, int bit) {
    return (Bit(bit) ? second : first) +
           __shfl_xor_sync(0xffffffffU, Bit(bit) ? first : second, bit);
  }

  __device__ __forceinline__ static void AddTo(int64_t& target, int64_t value) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&target), value);
  }

  int64_t total_ = 0;
};

// To voxel `h` of a slice's sums.
template <int kChannels>
__device__ __forceinline__ void AddResidual(float* sums, int h, Piece<kChannels> residual) {
#pragma unroll
  for (int i = 0; i < kChannels / 2; ++i) {
    sums[SumIndex(h, 2 * i)] += residual.Pair(i).x;
    sums[SumIndex(h, 2 * i + 1)] += residual.Pair(i).y;
  }
}

// Stores voxel `h` of a slice's sums, and counts it in `partial`.
template <int kChannels>
__device__ __forceinline__ void StoreVoxel(const float* sums, int h, __half* target,
                                           float (&partial)[kChannels / 2]) {
  Piece<kChannels> piece;
#pragma unroll
  for (int i = 0; i < kChannels / 2; ++i) {
    const float first = sums[SumIndex(h, 2 * i)];
    const float second = sums[SumIndex(h, 2 * i + 1)];
    piece.pairs[i] = gpu::PackPair<__half>(first, second);
    float* quad = partial + i / 2 * 2;
    quad[0] += first + second;
    quad[1] = fmaf(first, first, fmaf(second, second, quad[1]));
  }
  *reinterpret_cast<Piece<kChannels>*>(target) = piece;
}

}  // namespace stillvox::kernels::convolution

#endif  // STILLVOX_KERNELS_CONVOLUTION_STAGES_CUH_
