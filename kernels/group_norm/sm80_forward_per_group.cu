// The forward pass of small 16-bit groups, with one block for each group.
//
// Each thread copies its vectors to shared memory, as (step, thread), with one batch of cp.async,
// and reads them twice: to reduce, and to write y. The kernel is bound by latency, so it has few
// instructions, all in float32, and one barrier unless there is a `pre`.
#include "kernels/common/warp.cuh"
#include "kernels/group_norm/sm80_vector_math.cuh"
#include "kernels/ptx/cp_async.cuh"

namespace stillvox::kernels::group_norm {
namespace {

template <typename Traits>
__global__ void __launch_bounds__(kGroupThreads)
    GroupNormPerGroupPackedForward(GroupNormProblem problem, TileScheduler scheduler,
                                   GroupNormOutputs outputs) {
  constexpr int kWarps = kGroupThreads / 32;
  // For a group of mean 0 and variance 1.
  __shared__ ChannelMap<float> table[kSmallGroupChannels];
  __shared__ Moments<float> warps[kWarps];
  uint4* held = reinterpret_cast<uint4*>(gpu::DynamicShared()) + threadIdx.x;
  const WorkTile work = scheduler.At(blockIdx.x);
  const ThreadVectors slice = scheduler.VectorsOf(work, Traits::kChannelsLast, threadIdx.x);
#pragma unroll 1
  for (int step = 0; step < slice.steps; ++step) {
    ptx::cp_async_cg_16(
        held + step * blockDim.x,
        static_cast<const uint4*>(problem.x) + slice.vector + step * scheduler.step_vectors, true);
  }
  ptx::cp_async_commit_group();
  if (threadIdx.x < scheduler.tile_channels) {
    const int last = static_cast<int>(problem.channels) - 1;
    const int channel =
        min(work.tile * scheduler.tile_channels + static_cast<int>(threadIdx.x), last);
    const RawChannel own(problem, work.item, channel);
    const float factor = 1 + own.scale.Value<float>(problem.scale);
    table[Swizzle<Traits>(threadIdx.x)] = {
        -own.pre.Value<float>(problem.pre), own.weight.Value<float>(problem.weight, 1) * factor,
        own.bias.Value<float>(problem.bias) * factor + own.shift.Value<float>(problem.shift)};
  }
  const int first = scheduler.Column(Traits::kChannelsLast, threadIdx.x) * Traits::kChannels;
  float centres[Traits::kChannels] = {};
  if (problem.pre.data != nullptr) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Traits::kChannels; ++i)
      centres[i] = table[Swizzle<Traits>(first + i)].centre;
  }

  // Distances from the warp's first value, and their squares.
  ptx::cp_async_wait_group();
  const float own_first = slice.steps > 0 ? Unpacked<Traits>(held[0])[0] - centres[0] : 0;
  const float pivot = __shfl_sync(0xffffffff, own_first, 0);
  float distances = 0, squares = 0;
#pragma unroll 1
  for (int step = 0; step < slice.steps; ++step) {
    Unpacked<Traits> x(held[step * blockDim.x]);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float distance = x[i] - (pivot + centres[Traits::kChannelsLast ? i : 0]);
      distances += distance;
      squares += distance * distance;
    }
  }
  const float count = 8 * __reduce_add_sync(0xffffffff, slice.steps);
  distances = WarpSum(distances);
  squares = WarpSum(squares);
  const float own_shift = __fdividef(distances, max(count, 1.0F));
  if (threadIdx.x % 32 == 0) {
    warps[threadIdx.x / 32] = {count, pivot + own_shift, squares - distances * own_shift};
  }
  __syncthreads();

  // The same over the warps, from the first one's mean.
  const Moments<float> part =
      threadIdx.x % kWarps < blockDim.x / 32 ? warps[threadIdx.x % kWarps] : Moments<float>{};
  const float centre = warps[0].mean;
  const float distance = part.mean - centre;
  float sums[] = {part.count, part.count * distance, part.m2 + part.count * distance * distance};
#pragma unroll
  for (int apart = kWarps / 2; apart > 0; apart /= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(0xffffffff, sum, apart);
  }
  const float inv_count = __fdividef(1, max(sums[0], 1.0F));
  const float shift = sums[1] * inv_count;
  const float spread = sums[2] * inv_count - shift * shift;
  const float variance = spread < 0 ? 0 : spread;
  const float padded = variance + static_cast<float>(problem.eps);
  LaneMaps<Traits> maps(table, first, problem.silu);
  maps.Rescale(centre + shift, padded == 0 ? 0 : rsqrtf(padded));
#pragma unroll 1
  for (int step = 0; step < slice.steps; ++step) {
    static_cast<uint4*>(outputs.y)[slice.vector + step * scheduler.step_vectors] =
        maps.Output(held[step * blockDim.x]);
  }
  if (threadIdx.x == 0) {
    WriteIfWanted<float>(outputs.mean, blockIdx.x, centre + shift);
    WriteIfWanted<float>(outputs.variance, blockIdx.x, variance);
  }
}

}  // namespace

Status Sm80ForwardPerGroup(const GroupNormProblem& problem, const Tiling& tiling,
                           const GroupNormOutputs& outputs, CUstream_st* stream) {
  const TileScheduler scheduler(problem, tiling);
  const int threads = tiling.columns * tiling.rows;
  const int shared_bytes = tiling.steps * threads * 16;
  WithPackedTraits(problem, [&]<typename Traits>(Traits) {
    if (shared_bytes > 32 << 10) {
      cudaFuncSetAttribute(GroupNormPerGroupPackedForward<Traits>,
                           cudaFuncAttributeMaxDynamicSharedMemorySize,
                           kGroupSteps * kGroupThreads * 16);
    }
    GroupNormPerGroupPackedForward<Traits>
        <<<scheduler.count, threads, shared_bytes, stream>>>(problem, scheduler, outputs);
  });
  return gpu::LaunchStatus("group norm");
}

}  // namespace stillvox::kernels::group_norm
