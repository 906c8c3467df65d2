// The passes over voxels. A thread takes a quad at a time, and blockIdx.y is the tile.
#include <cuda_fp16.h>

#include "kernels/common/launch.cuh"
#include "kernels/ptx/math.cuh"
#include "server/models/residual_unet/kernels/voxel_steps.h"
#include "server/models/residual_unet/kernels/work.h"

namespace stillvox::kernels::tile {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

// In a fixed order. Only thread 0 gets the result, and `warps` is in use until the next barrier.
__device__ Sums SumOverBlock(Sums sums, double (&warps)[kWarps][2]) {
  for (int step = 16; step > 0; step /= 2) {
    sums.Add({__shfl_down_sync(~0U, sums.first, step), __shfl_down_sync(~0U, sums.second, step)});
  }
  if (threadIdx.x % 32 == 0) {
    warps[threadIdx.x / 32][0] = sums.first;
    warps[threadIdx.x / 32][1] = sums.second;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kWarps; ++warp) sums.Add({warps[warp][0], warps[warp][1]});
  }
  return sums;
}

// A block takes a chunk. Whichever of a tile's blocks ends last adds up all of their sums, in an
// order that does not depend on which it is.
template <typename Pass>
__global__ void __launch_bounds__(kThreads) Reduce(const Work work, const Pass pass) {
  __shared__ double warps[kWarps][2];
  const int index = blockIdx.y;
  TileState& stored = work.states[index];
  const TileState state = stored;
  const int end = min((blockIdx.x + 1) * kChunk, work.quad_count);
  Sums sums;
#pragma unroll 1
  for (int quad = blockIdx.x * kChunk + threadIdx.x; quad < end; quad += kThreads) {
    sums.Add(pass.Visit(work, index, state, quad));
  }
  sums = SumOverBlock(sums, warps);

  Sums* chunks = work.chunk_sums + int64_t{index} * work.chunk_count;
  bool last = false;
  if (threadIdx.x == 0) {
    chunks[blockIdx.x] = sums;
    __threadfence();
    // The last arrival wraps the count to 0, ready for the next pass.
    last = atomicInc(&stored.arrivals, gridDim.x - 1) == gridDim.x - 1;
    if (last) __threadfence();
  }
  if (__syncthreads_or(last) == 0) return;
  sums = {};
  for (int chunk = threadIdx.x; chunk < work.chunk_count; chunk += kThreads) {
    const double2 pair = __ldcg(reinterpret_cast<const double2*>(chunks + chunk));
    sums.Add({pair.x, pair.y});
  }
  sums = SumOverBlock(sums, warps);
  if (threadIdx.x == 0) pass.Conclude(index, sums, stored);
}

__global__ void __launch_bounds__(kThreads) WriteFeatures(const Work work, uint4* features) {
  const int quad = blockIdx.x * kThreads + threadIdx.x;
  if (quad >= work.quad_count) return;
  const TileState state = work.states[blockIdx.y];
  const QuadFeatures values = FeaturesOf(work, blockIdx.y, state, quad);
  const auto pack = [&](int voxel, int first) {
    return ptx::cvt_rn_x2<__half>(values.at[voxel][first], values.at[voxel][first + 1]);
  };
  uint4* target = features + 2 * work.QuadIndex(blockIdx.y, quad);
  target[0] = {pack(0, 0), pack(0, 2), pack(1, 0), pack(1, 2)};
  target[1] = {pack(2, 0), pack(2, 2), pack(3, 0), pack(3, 2)};
}

struct alignas(8) HalfQuad {
  __half2 low, high;
};

__global__ void __launch_bounds__(kThreads) Finish(const Work work, const HalfQuad* noise) {
  const int quad = blockIdx.x * kThreads + threadIdx.x;
  if (quad >= work.quad_count) return;
  const Tile tile = work.states[blockIdx.y].tile;
  FinishQuad(work, blockIdx.y, tile, quad, [&](int64_t at) {
    const auto [low, high] = noise[at];
    return Quad{{__low2float(low), __high2float(low), __low2float(high), __high2float(high)}};
  });
}

gpu::Grid GridOf(const Work& work, int quads_a_block) {
  return {dim3(CeilDiv(work.quad_count, quads_a_block), work.tiles), kThreads};
}

}  // namespace

Status PrepareOnCuda(const Work& work, std::span<const std::byte> head,
                     const PreparedTiles& prepared, CUstream_st* stream) {
  // The driver has taken a copy of pageable memory by the time that this returns.
  if (cudaMemcpyAsync(work.states, head.data(), head.size(), cudaMemcpyHostToDevice, stream) !=
      cudaSuccess) {
    return gpu::LaunchStatus("tile");
  }
  gpu::Launch(Reduce<LoadPass>, GridOf(work, kChunk), stream, work, LoadPass{});
  if (work.weights != nullptr) EstimateOnCuda(work, stream);
  gpu::Launch(Reduce<SigmaPass>, GridOf(work, kChunk), stream, work, SigmaPass{prepared});
  gpu::Launch(WriteFeatures, GridOf(work, kThreads), stream, work,
              static_cast<uint4*>(prepared.features));
  return gpu::LaunchStatus("tile");
}

Status FinishOnCuda(const Work& work, const void* noise, CUstream_st* stream) {
  gpu::Launch(Finish, GridOf(work, kThreads), stream, work, static_cast<const HalfQuad*>(noise));
  return gpu::LaunchStatus("tile");
}

}  // namespace stillvox::kernels::tile
