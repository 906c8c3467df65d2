// The backward pass of small 16-bit groups, in one cooperative launch.
//
// A block takes one group at a time. Each thread copies its vectors of x and dy to shared memory
// with one batch of cp.async, and reads them twice: to reduce, and to write dx. Shared memory is
// (step, x or dy, thread), beside the channels' coefficients. The grid synchronises once, to sum
// the gradients of weight and bias over the items.
#include <cooperative_groups.h>

#include "kernels/common/warp.cuh"
#include "kernels/group_norm/sm80_reduce.cuh"
#include "kernels/ptx/cp_async.cuh"

namespace stillvox::kernels::group_norm {
namespace {

template <typename Traits>
__device__ void BackwardOfGroup(const GroupNormProblem& problem, const TileScheduler& scheduler,
                                const GroupNormGradients& gradients, unsigned index,
                                AffineGradient* terms) {
  __shared__ ChannelMap<float> table[kSmallGroupChannels];
  __shared__ GradientMap<float> gradient_table[kSmallGroupChannels];
  __shared__ GradientSums<float> parts[kSmallGroupChannels * kGroupThreads / 32];
  uint4* held = reinterpret_cast<uint4*>(gpu::DynamicShared()) + threadIdx.x;
  const WorkTile work = scheduler.At(index);
  const ThreadVectors slice = scheduler.VectorsOf(work, Traits::kChannelsLast, threadIdx.x);
#pragma unroll 1
  for (int step = 0; step < slice.steps; ++step) {
    const int64_t vector = slice.vector + step * scheduler.step_vectors;
    ptx::cp_async_cg_16(held + 2 * step * blockDim.x, static_cast<const uint4*>(problem.x) + vector,
                        true);
    ptx::cp_async_cg_16(held + (2 * step + 1) * blockDim.x,
                        static_cast<const uint4*>(gradients.y) + vector, true);
  }
  ptx::cp_async_commit_group();

  // In the first warp, lane c looks after channel c.
  const int64_t own = work.tile * scheduler.tile_channels + threadIdx.x;
  const bool has_channel = threadIdx.x < scheduler.tile_channels && own < problem.channels;
  Channel channel(0, 0, 0, 0, 0);
  Group group(0, 0, 0);
  if (has_channel) {
    const RawChannel raw(problem, work.item, own);
    group = Group::Saved<float>(problem, gradients, index);
    channel = Channel(problem, raw);
    table[Swizzle<Traits>(threadIdx.x)] = group.Map<float>(channel);
  }
  __syncthreads();
  const int first = scheduler.Column(Traits::kChannelsLast, threadIdx.x) * Traits::kChannels;
  const LaneMaps<Traits> maps(table, first, problem.silu);
  float lane_sums[Traits::kChannels][3] = {};
  ptx::cp_async_wait_group();
#pragma unroll 1
  for (int step = 0; step < slice.steps; ++step) {
    maps.AddGradient(held[2 * step * blockDim.x], held[(2 * step + 1) * blockDim.x], lane_sums);
  }
  GradientSums<double> sums;
  sums.Merge(ColumnSums<Traits>(scheduler).Gradients(slice.steps, problem.silu, lane_sums, parts));

  if (threadIdx.x < 32) {
    GroupSums total;
    total.Add(channel, sums);
    double values[] = {total.count, total.centred, total.dz, total.dz_centred};
    SumLanes(values, scheduler.tile_channels);
    total = {values[0], values[1], values[2], values[3]};
    const int64_t row = work.item * problem.channels + own;
    if (has_channel) {
      terms[row] = FinishChannel<typename Traits::Element>(group, total, channel, sums, gradients,
                                                           row, gradient_table[threadIdx.x]);
    }
  }
  __syncthreads();
  GradientMap<float> gradient_maps[Traits::kChannels];
#pragma unroll
  for (int i = 0; i < Traits::kChannels; ++i) gradient_maps[i] = gradient_table[first + i];
#pragma unroll 1
  for (int step = 0; step < slice.steps; ++step) {
    auto* dx = static_cast<uint4*>(gradients.x) + slice.vector + step * scheduler.step_vectors;
    *dx = maps.InputGradient(held[2 * step * blockDim.x], held[(2 * step + 1) * blockDim.x],
                             gradient_maps);
  }
}

template <typename Traits>
__global__ void __launch_bounds__(kGroupThreads, 1)
    GroupNormPerGroupBackward(GroupNormProblem problem, TileScheduler scheduler,
                              GroupNormGradients gradients, AffineGradient* terms) {
  for (unsigned group = blockIdx.x; group < static_cast<unsigned>(problem.items * problem.groups);
       group += gridDim.x) {
    BackwardOfGroup<Traits>(problem, scheduler, gradients, group, terms);
  }
  if (gradients.weight == nullptr && gradients.bias == nullptr) return;
  cooperative_groups::this_grid().sync();
  for (int64_t c = blockIdx.x * blockDim.x + threadIdx.x; c < problem.channels;
       c += gridDim.x * blockDim.x) {
    WriteAffineGradient<typename Traits::Element>(problem, terms, c, gradients);
  }
}

}  // namespace

Status Sm80BackwardPerGroup(const GroupNormProblem& problem, const Tiling& tiling,
                            const GroupNormGradients& gradients, void* workspace,
                            CUstream_st* stream) {
  const int threads = tiling.columns * tiling.rows;
  const gpu::Grid grid = {static_cast<unsigned>(problem.items * problem.groups), threads,
                          tiling.steps * threads * 32};
  WithPackedTraits(problem, [&]<typename Traits>(Traits) {
    LaunchCooperative(GroupNormPerGroupBackward<Traits>, grid, kSmallGroupSharedBytes, stream,
                      problem, TileScheduler(problem, tiling), gradients,
                      static_cast<AffineGradient*>(workspace));
  });
  return gpu::LaunchStatus("group norm backward");
}

}  // namespace stillvox::kernels::group_norm
