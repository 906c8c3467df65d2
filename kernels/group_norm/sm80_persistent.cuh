// What the two persistent kernels share.
//
// Tiling. One block of 512 threads runs on each SM, and takes work tiles round-robin, a wave at a
// time (tile_scheduler.h). It reduces its work tiles, synchronises with the grid, finishes its part
// of the groups, synchronises again, and writes its work tiles in reverse order.
//
// Pipeline. Each thread keeps eight cp.async loads in flight, into a ring of stages that fills the
// rest of shared memory (sm80_pipeline.cuh).
//
// Shared memory. A static table of the channels' coefficients, the reduction's scratch, and the
// stages, each of which is (input, thread) in 16-byte vectors.
#ifndef STILLVOX_KERNELS_GROUP_NORM_SM80_PERSISTENT_CUH_
#define STILLVOX_KERNELS_GROUP_NORM_SM80_PERSISTENT_CUH_

#include <cooperative_groups.h>

#include <utility>

#include "kernels/group_norm/sm80_pipeline.cuh"
#include "kernels/group_norm/sm80_reduce.cuh"
#include "kernels/group_norm/workspace.cuh"

namespace stillvox::kernels::group_norm {

// The most channels whose maps a block keeps in shared memory.
inline constexpr int kTableChannels = 256;

// Keeps the maps of several waves in shared memory, because a blocking load would queue behind the
// pipeline's. Calls fill(index in the table, item, channel) if `wave` starts a new table, and
// returns where the wave's channels are.
template <typename Traits, typename Fill>
__device__ int FillTable(const GroupNormProblem& problem, const PipelinePlan& plan, int wave,
                         bool backwards, bool first, Fill fill) {
  const TileScheduler& scheduler = plan.scheduler;
  const int shift = scheduler.column_bits + (Traits::kChannelsLast ? 3 : 0);
  const int last = (kTableChannels >> shift) - 1;
  if (first || (wave & last) == (backwards ? last : 0)) {
    __syncthreads();
    const int index = blockIdx.x + ((wave & ~last) + (threadIdx.x >> shift)) * gridDim.x;
    const WorkTile work = scheduler.At(index);
    const int channel = (work.tile << shift) + (threadIdx.x & (scheduler.tile_channels - 1));
    if (threadIdx.x < kTableChannels && index < scheduler.count && channel < problem.channels) {
      fill(Swizzle<Traits>(threadIdx.x), work.item, channel);
    }
    __syncthreads();
  }
  return (wave & last) << shift;
}

// Thread c has channel c of the work tile. `partials` is (items, channels, chunks).
template <typename Partial>
__device__ void WritePartial(const GroupNormProblem& problem, const TileScheduler& scheduler,
                             const WorkTile& work, const Partial& own, Partial* partials) {
  const int channel = work.tile * scheduler.tile_channels + threadIdx.x;
  if (threadIdx.x < scheduler.tile_channels && channel < problem.channels) {
    partials[(work.item * problem.channels + channel) * scheduler.chunks + work.chunk] = own;
  }
}

// A group that a block finishes. Thread c has its channel c.
struct BlockGroup {
  __device__ BlockGroup(const GroupNormProblem& problem, unsigned index)
      : index(index),
        item(index / static_cast<unsigned>(problem.groups)),
        channels(ChannelsOf(problem, index - item * problem.groups)),
        row(item * problem.channels + channels.first),
        parameters(problem, item, channels.first + min(int64_t{threadIdx.x}, channels.count - 1)) {}

  // Among the groups of all items.
  unsigned index;
  unsigned item;
  ChannelRange channels;
  // Its first channel's, in an array of (items, channels).
  int64_t row;
  RawChannel parameters;
};

// Neighbouring lanes that read one channel's partial results. A group's channels all get theirs at
// once.
struct ChannelLanes {
  __device__ explicit ChannelLanes(int channels)
      : bits(Bits(channels)),
        lanes(1 << bits),
        channel(threadIdx.x >> bits),
        lane(threadIdx.x & (lanes - 1)),
        has_channel(channel < channels) {}

  __device__ static int Bits(int channels) {
    return min(5, __clz(channels - 1) - __clz(kGroupThreads - 1));
  }

  // Visits the lane's part of the results, and some empty ones. `partials` is (the group's
  // channels, chunks).
  template <typename Partial, typename Visit>
  __device__ void ForChunks(const Partial* partials, int chunks, Visit visit) const {
    // With five, a warp reads a chunk from each SM of a large device in one round.
    constexpr int kBatch = 5;
    if (!has_channel) return;
    partials += int64_t{channel} * chunks;
#pragma unroll 1
    for (int first = lane; first < chunks; first += lanes * kBatch) {
      Partial batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + lanes * i < chunks) batch[i] = partials[first + lanes * i];
      }
#pragma unroll
      for (const Partial& partial : batch) visit(partial);
    }
  }

  int bits, lanes, channel, lane;
  bool has_channel;
};

// Calls finish(BlockGroup) for the block's part of the groups, between two grid-wide barriers.
template <typename Finish>
__device__ void FinishGroups(const GroupNormProblem& problem, Finish finish) {
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  const unsigned groups = problem.items * problem.groups;
  auto arrival = grid.barrier_arrive();
  // The parameters load while the block waits.
  BlockGroup group(problem, min(blockIdx.x, groups - 1));
  grid.barrier_wait(std::move(arrival));
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < groups; index += gridDim.x) {
    if (index != blockIdx.x) group = BlockGroup(problem, index);
    finish(group);
  }
  grid.sync();
}

}  // namespace stillvox::kernels::group_norm

#endif  // STILLVOX_KERNELS_GROUP_NORM_SM80_PERSISTENT_CUH_
