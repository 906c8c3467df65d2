// Each pass is one launch, in which blockIdx.y is the tile.
#include <cuda_fp16.h>

#include "kernels/common/launch.cuh"
#include "server/models/adaptive_unet/kernels/stages.h"
#include "server/models/adaptive_unet/kernels/work.h"

namespace stillvox::kernels::adaptive {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / 32;

template <typename Pass>
__global__ void __launch_bounds__(kThreads)
    VisitItems(const Work work, const Pass pass, int items) {
  const int item = blockIdx.x * kThreads + threadIdx.x;
  if (item >= items) return;
  const TileState state = work.states[blockIdx.y];
  pass.Visit(work, blockIdx.y, state, item);
}

// In a fixed order. Only thread 0 gets the result, and `warps` is in use until the next barrier.
template <int N>
__device__ __forceinline__ void SumOverBlock(Sums<N>& sums, double (&warps)[kWarps][N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
#pragma unroll
    for (int step = 16; step > 0; step /= 2) sums.at[i] += __shfl_down_sync(~0U, sums.at[i], step);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32][i] = sums.at[i];
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    for (int warp = 1; warp < kWarps; ++warp) sums.at[i] += warps[warp][i];
  }
}

// A block takes a chunk. Whichever of a tile's blocks ends last adds up all of their sums, in an
// order that does not depend on which it is. With four blocks on each SM, the cells of a full tile
// are one wave.
template <typename Pass>
__global__ void __launch_bounds__(kThreads, 4)
    SumItems(const Work work, const Pass pass, int items, int chunk) {
  const int tile = blockIdx.y;
  TileState& stored = work.states[tile];
  const TileState state = stored;
  using Total = decltype(pass.Visit(work, tile, state, 0));
  constexpr int kCount = Total::kCount;
  __shared__ double warps[kWarps][kCount];
  const int begin = blockIdx.x * chunk;
  const int end = min(begin + chunk, items);
  Total sums;
#pragma unroll 1
  for (int item = begin + threadIdx.x; item < end; item += kThreads) {
    sums.Add(pass.Visit(work, tile, state, item));
  }
  SumOverBlock(sums, warps);

  Total* chunks = reinterpret_cast<Total*>(work.chunk_sums) + int64_t{tile} * gridDim.x;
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
  for (unsigned index = threadIdx.x; index < gridDim.x; index += kThreads) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums.at[i] += __ldcg(&chunks[index].at[i]);
  }
  SumOverBlock(sums, warps);
  if (threadIdx.x == 0) pass.Conclude(work, tile, sums, stored);
}

struct Cuda {
  gpu::Grid GridOf(int items, int items_a_block) const {
    return {dim3(CeilDiv(items, items_a_block), work.tiles), kThreads};
  }

  template <typename Pass>
  void ForEach(int items, const Pass& pass) const {
    gpu::Launch(VisitItems<Pass>, GridOf(items, kThreads), stream, work, pass, items);
  }

  template <typename Pass>
  void Reduce(int items, int chunk, const Pass& pass) const {
    gpu::Launch(SumItems<Pass>, GridOf(items, chunk), stream, work, pass, items, chunk);
  }

  const Work& work;
  cudaStream_t stream;
};

}  // namespace

Status RunOnCuda(Stage stage, const Work& work, std::span<const TileState> states,
                 CUstream_st* stream) {
  // The driver has taken a copy of pageable memory by the time that this returns.
  if (states.empty() || cudaMemcpyAsync(work.states, states.data(), states.size_bytes(),
                                        cudaMemcpyHostToDevice, stream) == cudaSuccess) {
    RunStage<__half>(stage, work, Cuda{work, stream});
  }
  return gpu::LaunchStatus("adaptive tile");
}

}  // namespace stillvox::kernels::adaptive
