// The forward pass of a large 16-bit tensor, as one persistent, cooperative kernel. It reduces the
// moments, synchronises the grid, and writes y from what is still on the chip of x.
// sm80_persistent.cuh describes the tiling, the pipeline and shared memory.
#include "kernels/common/warp.cuh"
#include "kernels/group_norm/sm80_persistent.cuh"

namespace stillvox::kernels::group_norm {
namespace {

// Thread c gets the moments of the work tile's channel c.
template <typename Traits>
__device__ Moments<float> MeasureWorkTile(const TileScheduler& scheduler,
                                          const ThreadVectors& slice,
                                          Pipeline<Traits, 1>& pipeline) {
  // Distances from the first value of the warp's part of a column, and their squares. They cancel
  // no more than the data vary.
  float pivot[Traits::kChannels];
  float sums[Traits::kChannels][2] = {};
#pragma unroll 1
  for (int step = 0; step < scheduler.steps; ++step) {
    uint4 vector[1];
    pipeline.ReadForward(vector);
    Unpacked<Traits> x(vector[0]);
    if (step == 0) {
#pragma unroll
      for (int i = 0; i < Traits::kChannels; ++i) {
        pivot[i] = __shfl_sync(
            0xffffffff, x[i],
            Traits::kChannelsLast ? scheduler.Column(Traits::kChannelsLast, threadIdx.x) : 0);
      }
    }
    if (step >= slice.steps) continue;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int slot = Traits::kChannelsLast ? i : 0;
      const float distance = x[i] - pivot[slot];
      sums[slot][0] += distance;
      sums[slot][1] += distance * distance;
    }
  }

  const ColumnSums<Traits> columns(scheduler);
  auto* shared = reinterpret_cast<Moments<float>*>(gpu::DynamicShared());
  float count = slice.steps * (8 / Traits::kChannels);
  columns.AddLanes(count, sums);
  const float inv_count = __frcp_rn(max(count, 1.0F));
  columns.StoreParts(shared, [&](int i) {
    const float shift = sums[i][0] * inv_count;
    return Moments<float>{count, count == 0 ? 0 : pivot[i] + shift,
                          sums[i][1] - sums[i][0] * shift};
  });
  if (threadIdx.x >= scheduler.tile_channels) return {};
  // The first part is empty only if all are.
  const float centre = shared[columns.Index(0, threadIdx.x)].mean;
  float total = 0, distances = 0, squares = 0;
#pragma unroll 4
  for (int i = 0; i < columns.parts(); ++i) {
    const Moments<float> part = shared[columns.Index(i, threadIdx.x)];
    const float distance = part.mean - centre;
    total += part.count;
    distances += part.count * distance;
    squares += part.m2 + part.count * distance * distance;
  }
  const float shift = distances * __frcp_rn(max(total, 1.0F));
  return {total, centre + shift, squares - distances * shift};
}

// Turns a group's partial moments into its maps. The whole grid waits for this.
__device__ void FinishGroup(const GroupNormProblem& problem, const GroupNormOutputs& outputs,
                            const BlockGroup& own, int chunks,
                            const ForwardWorkspace<float>& memory) {
  constexpr int kWarps = kGroupThreads / 32;
  __shared__ double shared[3][kWarps];
  const int count = own.channels.count;
  const Moments<float>* partials = memory.partials + own.row * chunks;
  // The count, and distances from this and their squares, for which float64 has digits to spare.
  const float pivot = partials->mean;
  double sums[3] = {};
  const ChannelLanes readers(count);
  const RawValue pre(problem.pre, own.item, own.channels.first + min(readers.channel, count - 1));
  readers.ForChunks(partials, chunks, [&](const Moments<float>& part) {
    const double distance = (part.mean - double{pivot}) + pre.Value(problem.pre);
    sums[0] += part.count;
    sums[1] += part.count * distance;
    sums[2] += part.m2 + part.count * distance * distance;
  });
  SumWarps(sums, shared, count);
  if (threadIdx.x >= count) return;
  const double inv_count = 1 / sums[0];
  const double shift = sums[1] * inv_count;
  const double spread = sums[2] * inv_count - shift * shift;
  const double variance = spread < 0 ? 0 : spread;
  memory.maps[own.row + threadIdx.x] =
      Group(pivot + shift, variance, problem.eps).Map<float>(Channel(problem, own.parameters));
  if (threadIdx.x == 0) {
    WriteIfWanted<float>(outputs.mean, own.index, pivot + shift);
    WriteIfWanted<float>(outputs.variance, own.index, variance);
  }
}

template <typename Traits>
__global__ void __launch_bounds__(kGroupThreads, 1)
    GroupNormPersistentForward(const __grid_constant__ GroupNormProblem problem,
                               const __grid_constant__ PipelinePlan plan, GroupNormOutputs outputs,
                               ForwardWorkspace<float> memory) {
  __shared__ ChannelMap<float> table[kTableChannels];
  const TileScheduler& scheduler = plan.scheduler;
  Pipeline<Traits, 1> pipeline(problem, plan, nullptr);
  for (int wave = 0; wave < pipeline.waves(); ++wave) {
    const WorkTile work = pipeline.WorkTileOf(wave);
    const ThreadVectors slice = scheduler.VectorsOf(work, Traits::kChannelsLast, threadIdx.x);
    WritePartial(problem, scheduler, work, MeasureWorkTile(scheduler, slice, pipeline),
                 memory.partials);
  }
  pipeline.Reverse();
  FinishGroups(problem, [&](const BlockGroup& own) {
    FinishGroup(problem, outputs, own, scheduler.chunks, memory);
  });

  for (int wave = pipeline.waves() - 1; wave >= 0; --wave) {
    const WorkTile work = pipeline.WorkTileOf(wave);
    const ThreadVectors slice = scheduler.VectorsOf(work, Traits::kChannelsLast, threadIdx.x);
    const int first = FillTable<Traits>(problem, plan, wave, true, wave == pipeline.waves() - 1,
                                        [&](int place, int64_t item, int channel) {
                                          table[place] =
                                              memory.maps[item * problem.channels + channel];
                                        });
    const LaneMaps<Traits> maps(
        table, first + scheduler.Column(Traits::kChannelsLast, threadIdx.x) * Traits::kChannels,
        problem.silu);
    int64_t vector = slice.vector + scheduler.steps * scheduler.step_vectors;
#pragma unroll 1
    for (int step = scheduler.steps - 1; step >= 0; --step) {
      uint4 x[1];
      pipeline.ReadBackward(x);
      vector -= scheduler.step_vectors;
      if (step < slice.steps) static_cast<uint4*>(outputs.y)[vector] = maps.Output(x[0]);
    }
  }
}

}  // namespace

Status Sm80ForwardPersistent(const GroupNormProblem& problem, const Tiling& tiling,
                             const GroupNormOutputs& outputs, void* workspace,
                             CUstream_st* stream) {
  const PipelinePlan plan(problem, tiling, CurrentDeviceLimits(), 1);
  WithPackedTraits(problem, [&]<typename Traits>(Traits) {
    LaunchCooperative(GroupNormPersistentForward<Traits>, GridOf(plan), kPersistentSharedBytes,
                      stream, problem, plan, outputs, {problem, tiling, workspace});
  });
  return gpu::LaunchStatus("group norm");
}

}  // namespace stillvox::kernels::group_norm
