// The prologue and epilogue that the sm90 and sm80 kernels share: loading the weights and the norm,
// adding the residual, storing, and summing the moments.
#ifndef STILLVOX_KERNELS_CONVOLUTION_PROLOGUE_EPILOGUE_CUH_
#define STILLVOX_KERNELS_CONVOLUTION_PROLOGUE_EPILOGUE_CUH_

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/common/warp.cuh"
#include "kernels/convolution/moments.h"
#include "kernels/convolution/tile_scheduler.h"
#include "kernels/ptx/cp_async.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/sync.cuh"

namespace stillvox::kernels::convolution {

// Neighbouring channels of one voxel, which move in one access.
template <int kChannels>
struct alignas(2 * kChannels) HalfVector {
  __device__ __forceinline__ float2 Pair(int i) const {
    return __half22float2(reinterpret_cast<const __half2&>(pairs[i]));
  }

  uint32_t pairs[kChannels / 2];
};

// Zeros unless `live`.
template <int kChannels>
__device__ __forceinline__ HalfVector<kChannels> LoadVector(const __half* source, bool live) {
  HalfVector<kChannels> vector = {};
  using Bits = std::conditional_t<kChannels == 8, uint4, uint2>;
  if (live) reinterpret_cast<Bits&>(vector) = __ldcg(reinterpret_cast<const Bits*>(source));
  return vector;
}

__device__ __forceinline__ void StartWeightCopy(char* shared, const void* weight, int bytes) {
  for (int at = 16 * threadIdx.x; at < bytes; at += 16 * blockDim.x) {
    ptx::cp_async_cg_16(shared + at, static_cast<const char*>(weight) + at, true);
  }
  ptx::cp_async_commit_group();
}

__device__ __forceinline__ void FinishWeightCopy() {
  ptx::cp_async_wait_group();
  ptx::fence_proxy_async();
  __syncthreads();
}

// A warpgroup puts an item's norm, times `factor`, in its own table.
__device__ __forceinline__ void FillNorm(const ConvolutionProblem& problem, int channels, int item,
                                         float factor, int warpgroup, Affine* table) {
  gpu::SyncWarpgroup(warpgroup);
  if (const int channel = threadIdx.x % gpu::kWarpgroupThreads; channel < channels) {
    const Affine affine = AffineOf(problem.norm, channels, item, channel);
    table[channel] = {affine.gain * factor, affine.offset * factor};
  }
  gpu::SyncWarpgroup(warpgroup);
}

// The norm and SiLU of two float16 values. It is given half of their norms, because silu(2h) =
// h + h tanh(h) takes one SFU instruction where the usual form takes two. Its error is less than
// that of rounding the argument to float16.
__device__ __forceinline__ uint32_t ActivatePair(uint32_t pair, const Affine* halved) {
  const auto silu = [](float value, const Affine& norm) {
    const float half = fmaf(norm.gain, value, norm.offset);
    return fmaf(half, ptx::tanh_approx(half), half);
  };
  const float2 values = __half22float2(reinterpret_cast<const __half2&>(pair));
  return ptx::cvt_rn_x2<__half>(silu(values.x, halved[0]), silu(values.y, halved[1]));
}

// Where a thread's accumulators lie in a patch: in two voxels, at y() and y() + 1.
struct AccumCoordinate {
  __device__ __forceinline__ static int y() {
    return threadIdx.x % gpu::kWarpgroupThreads / 32 * 2;
  }
  __device__ __forceinline__ static int x() { return threadIdx.x % 32 / 4; }
  // Which quarter of an N tile's channels it has.
  __device__ __forceinline__ static int quarter() { return threadIdx.x % 4; }
};

// The accumulator of a thread's channel c in its voxel `h`.
__device__ __forceinline__ constexpr int AccumIndex(int h, int c) {
  return c / 2 * 4 + 2 * h + c % 2;
}

// A warp's part of the moments of one N tile, of which each lane stores kChannels.
//
// Floats are added only within a warp's 16 voxels of one patch, and integers from there on. So it
// makes no difference which worker computes a patch.
template <int kChannels>
class MomentSums {
 public:
  // A patch's sums in one lane: for each four channels, the sum and then the sum of squares.
  using Partial = float[kChannels / 2];

  __device__ __forceinline__ void Add(const Partial& partial) {
    float value;
    if constexpr (kChannels == 8) {
      value = ReduceScatter(ReduceScatter(partial[0], partial[2], 16),
                            ReduceScatter(partial[1], partial[3], 16), 8);
    } else {
      value = ReduceScatter(partial[0], partial[1], 8);
      value += __shfl_xor_sync(0xffffffffU, value, 16);
    }
    value += __shfl_xor_sync(0xffffffffU, value, 4);
    total_ += FixedPointPart(value, Bit(4));
  }

  // Adds the totals to global memory and clears them. `n_tile` points at an item's moments for the
  // N tile's first channel, and `voxels` is the number that this lane has stored.
  __device__ __forceinline__ void Flush(Moments* n_tile, int voxels) {
    voxels = __reduce_add_sync(0xffffffffU, voxels) / 4;
    if (kChannels == 8 || Bit(16) == 0) {
      Moments& moments =
          n_tile[AccumCoordinate::quarter() * (kChannels / kMomentChannels) + Bit(16)];
      AddTo((Bit(8) == 0 ? moments.sum : moments.squares)[Bit(4)], total_);
      if (Bit(8) + Bit(4) == 0) AddTo(moments.voxels, voxels);
    }
    total_ = 0;
  }

 private:
  __device__ __forceinline__ static int Bit(int bit) { return (threadIdx.x & bit) != 0; }

  // Between two lanes that differ in `bit`: the lower gets the sum of both their `first`, and the
  // upper that of their `second`.
  __device__ __forceinline__ static float ReduceScatter(float first, float second, int bit) {
    return (Bit(bit) ? second : first) +
           __shfl_xor_sync(0xffffffffU, Bit(bit) ? first : second, bit);
  }

  __device__ __forceinline__ static void AddTo(int64_t& target, int64_t value) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&target), value);
  }

  int64_t total_ = 0;
};

// Adds to the accumulators of a thread's voxel `h`.
template <int kChannels>
__device__ __forceinline__ void AddResidual(float* acc, int h, HalfVector<kChannels> residual) {
#pragma unroll
  for (int i = 0; i < kChannels / 2; ++i) {
    acc[AccumIndex(h, 2 * i)] += residual.Pair(i).x;
    acc[AccumIndex(h, 2 * i + 1)] += residual.Pair(i).y;
  }
}

// Rounds a thread's voxel `h`, and adds it to the moments in `partial`.
template <int kChannels>
__device__ __forceinline__ HalfVector<kChannels> RoundVoxel(const float* acc, int h,
                                                            float (&partial)[kChannels / 2]) {
  HalfVector<kChannels> vector;
#pragma unroll
  for (int i = 0; i < kChannels / 2; ++i) {
    const float first = acc[AccumIndex(h, 2 * i)];
    const float second = acc[AccumIndex(h, 2 * i + 1)];
    vector.pairs[i] = ptx::cvt_rn_x2<__half>(first, second);
    float* moment = partial + i / 2 * 2;
    moment[0] += first + second;
    moment[1] = fmaf(first, first, fmaf(second, second, moment[1]));
  }
  return vector;
}

template <int kChannels>
__device__ __forceinline__ void StoreVoxel(const float* acc, int h, __half* target,
                                           float (&partial)[kChannels / 2]) {
  *reinterpret_cast<HalfVector<kChannels>*>(target) = RoundVoxel<kChannels>(acc, h, partial);
}

}  // namespace stillvox::kernels::convolution

#endif  // STILLVOX_KERNELS_CONVOLUTION_PROLOGUE_EPILOGUE_CUH_
