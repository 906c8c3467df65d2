// The backward pass of a large 16-bit tensor, as one persistent, cooperative kernel. It reduces the
// gradient sums, synchronises the grid, and writes dx from what is still on the chip of x and dy.
// sm80_persistent.cuh describes the tiling, the pipeline and shared memory.
#include "kernels/common/warp.cuh"
#include "kernels/group_norm/sm80_persistent.cuh"

namespace stillvox::kernels::group_norm {
namespace {

// Turns a group's partial sums into its gradient maps. The whole grid waits for this.
template <typename T>
__device__ void FinishGroup(const GroupNormProblem& problem, const GroupNormGradients& gradients,
                            const BlockGroup& own, int chunks,
                            const BackwardWorkspace<float>& memory) {
  constexpr int kWarps = kGroupThreads / 32;
  __shared__ double shared[4][kWarps];
  auto* channel_sums = reinterpret_cast<GradientSums<double>*>(gpu::DynamicShared());
  const int count = own.channels.count;
  const float mean = static_cast<const float*>(gradients.mean)[own.index];
  const float variance = static_cast<const float*>(gradients.variance)[own.index];
  const ChannelLanes readers(count);
  GradientSums<double> lane_sums;
  readers.ForChunks(memory.partials + own.row * chunks, chunks,
                    [&](const GradientSums<float>& part) { lane_sums.Merge(part); });
  double merged[] = {lane_sums.count, lane_sums.centred, lane_sums.dz, lane_sums.dz_centred};
  SumLanes(merged, readers.lanes);
  __syncthreads();
  if (readers.has_channel && readers.lane == 0) {
    channel_sums[readers.channel] = {merged[0], merged[1], merged[2], merged[3]};
  }
  const Channel channel(problem, own.parameters);
  const Group group(mean, variance, problem.eps);
  __syncthreads();
  const auto sums = threadIdx.x < count ? channel_sums[threadIdx.x] : GradientSums<double>{};
  GroupSums total;
  total.Add(channel, sums);
  double values[] = {total.count, total.centred, total.dz, total.dz_centred};
  if (count > 32) {
    SumWarps(values, shared, count);
  } else if (threadIdx.x < 32) {
    SumLanes(values, count);
  }
  if (threadIdx.x >= count) return;
  memory.terms[own.row + threadIdx.x] = FinishChannel<T>(
      group, {values[0], values[1], values[2], values[3]}, channel, sums, gradients,
      own.row + threadIdx.x, memory.gradient_maps[own.row + threadIdx.x]);
}

template <typename Traits>
__global__ void __launch_bounds__(kGroupThreads, 1)
    GroupNormPersistentBackward(const __grid_constant__ GroupNormProblem problem,
                                const __grid_constant__ PipelinePlan plan,
                                GroupNormGradients gradients, BackwardWorkspace<float> memory) {
  using T = typename Traits::Element;
  __shared__ ChannelMap<float> table[kTableChannels];
  __shared__ GradientMap<float> gradient_table[kTableChannels];
  const TileScheduler& scheduler = plan.scheduler;
  Pipeline<Traits, 2> pipeline(problem, plan, gradients.y);
  for (int wave = 0; wave < pipeline.waves(); ++wave) {
    const WorkTile work = pipeline.WorkTileOf(wave);
    const ThreadVectors slice = scheduler.VectorsOf(work, Traits::kChannelsLast, threadIdx.x);
    const int first = FillTable<Traits>(
        problem, plan, wave, false, false, [&](int place, int64_t item, int channel) {
          const RawChannel raw(problem, item, channel);
          const unsigned width = ChannelsOf(problem, 0).count;
          const Group group =
              Group::Saved<float>(problem, gradients, item * problem.groups + channel / width);
          table[place] = group.Map<float>(Channel(problem, raw));
        });
    const LaneMaps<Traits> maps(
        table, first + scheduler.Column(Traits::kChannelsLast, threadIdx.x) * Traits::kChannels,
        problem.silu);
    if (work.chunk == 0 && threadIdx.x < scheduler.tile_channels) {
      const int channel = work.tile * scheduler.tile_channels + threadIdx.x;
      if (channel < problem.channels) {
        memory.maps[work.item * problem.channels + channel] =
            table[Swizzle<Traits>(first + threadIdx.x)];
      }
    }
    float sums[Traits::kChannels][3] = {};
#pragma unroll 1
    for (int step = 0; step < scheduler.steps; ++step) {
      uint4 vectors[2];
      pipeline.ReadForward(vectors);
      if (step < slice.steps) maps.AddGradient(vectors[0], vectors[1], sums);
    }
    auto* shared = reinterpret_cast<GradientSums<float>*>(gpu::DynamicShared());
    WritePartial(problem, scheduler, work,
                 ColumnSums<Traits>(scheduler).Gradients(slice.steps, problem.silu, sums, shared),
                 memory.partials);
  }
  pipeline.Reverse();
  FinishGroups(problem, [&](const BlockGroup& own) {
    FinishGroup<T>(problem, gradients, own, scheduler.chunks, memory);
  });

  for (int wave = pipeline.waves() - 1; wave >= 0; --wave) {
    const WorkTile work = pipeline.WorkTileOf(wave);
    const ThreadVectors slice = scheduler.VectorsOf(work, Traits::kChannelsLast, threadIdx.x);
    const int first = scheduler.Column(Traits::kChannelsLast, threadIdx.x) * Traits::kChannels +
                      FillTable<Traits>(problem, plan, wave, true, wave == pipeline.waves() - 1,
                                        [&](int place, int64_t item, int channel) {
                                          const int64_t row = item * problem.channels + channel;
                                          table[place] = memory.maps[row];
                                          gradient_table[place] = memory.gradient_maps[row];
                                        });
    const LaneMaps<Traits> maps(table, first, problem.silu);
    GradientMap<float> gradient_maps[Traits::kChannels];
#pragma unroll
    for (int i = 0; i < Traits::kChannels; ++i)
      gradient_maps[i] = gradient_table[Swizzle<Traits>(first + i)];
    int64_t vector = slice.vector + scheduler.steps * scheduler.step_vectors;
#pragma unroll 1
    for (int step = scheduler.steps - 1; step >= 0; --step) {
      uint4 vectors[2];
      pipeline.ReadBackward(vectors);
      vector -= scheduler.step_vectors;
      if (step < slice.steps) {
        static_cast<uint4*>(gradients.x)[vector] =
            maps.InputGradient(vectors[0], vectors[1], gradient_maps);
      }
    }
  }
  // Left to the last blocks, which never have more work tiles than the others.
  for (int64_t c = (gridDim.x - 1 - blockIdx.x) * kGroupThreads + threadIdx.x; c < problem.channels;
       c += gridDim.x * kGroupThreads) {
    WriteAffineGradient<T>(problem, memory.terms, c, gradients);
  }
}

}  // namespace

Status Sm80BackwardPersistent(const GroupNormProblem& problem, const Tiling& tiling,
                              const GroupNormGradients& gradients, void* workspace,
                              CUstream_st* stream) {
  const PipelinePlan plan(problem, tiling, CurrentDeviceLimits(), 2);
  WithPackedTraits(problem, [&]<typename Traits>(Traits) {
    LaunchCooperative(GroupNormPersistentBackward<Traits>, GridOf(plan), kPersistentSharedBytes,
                      stream, problem, plan, gradients, {problem, tiling, workspace});
  });
  return gpu::LaunchStatus("group norm backward");
}

}  // namespace stillvox::kernels::group_norm
