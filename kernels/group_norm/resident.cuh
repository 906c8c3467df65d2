// What the two resident kernels share. Each sums its pieces, meets the other blocks, finishes its
// share of the groups, meets them again, and writes its pieces.
#ifndef STILLVOX_KERNELS_GROUP_NORM_RESIDENT_CUH_
#define STILLVOX_KERNELS_GROUP_NORM_RESIDENT_CUH_

#include <cooperative_groups.h>

#include <utility>

#include "kernels/group_norm/ring.cuh"
#include "kernels/group_norm/sums.cuh"
#include "kernels/group_norm/workspace.cuh"

namespace stillvox::kernels::group_norm {

// The most channels whose maps a block keeps at hand.
inline constexpr int kTableChannels = 256;

// Keeps the maps of several turns in shared memory, because a load that is waited for would queue
// behind the ring's. Calls fill(place in the table, item, channel) if `turn` starts a new table,
// and returns where the turn's channels are.
template <typename F, typename Fill>
__device__ int FillTable(const GroupNormProblem& problem, const RingPlan& plan, int turn,
                         bool backwards, bool first, Fill fill) {
  const Pieces& pieces = plan.pieces;
  const int shift = pieces.column_bits + (F::kLast ? 3 : 0);
  const int last = (kTableChannels >> shift) - 1;
  if (first || (turn & last) == (backwards ? last : 0)) {
    __syncthreads();
    const int index = blockIdx.x + ((turn & ~last) + (threadIdx.x >> shift)) * gridDim.x;
    const Piece piece = pieces.At(index);
    const int channel = (piece.tile << shift) + (threadIdx.x & (pieces.tile_channels - 1));
    if (threadIdx.x < kTableChannels && index < pieces.count && channel < problem.channels) {
      fill(Place<F>(threadIdx.x), piece.item, channel);
    }
    __syncthreads();
  }
  return (turn & last) << shift;
}

// Thread c has channel c of the lane's tile. `partials` is (items, channels, chunks).
template <typename Partial>
__device__ void WritePartial(const GroupNormProblem& problem, const Pieces& pieces,
                             const Piece& piece, const Partial& own, Partial* partials) {
  const int channel = piece.tile * pieces.tile_channels + threadIdx.x;
  if (threadIdx.x < pieces.tile_channels && channel < problem.channels) {
    partials[(piece.item * problem.channels + channel) * pieces.chunks + piece.chunk] = own;
  }
}

// A group that a block finishes. Thread c has its channel c.
struct OwnGroup {
  __device__ OwnGroup(const GroupNormProblem& problem, unsigned index)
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
  FetchedChannel parameters;
};

// Neighbouring lanes that read one channel's partial results. A group's channels all get theirs at
// once.
struct Team {
  __device__ explicit Team(int channels)
      : bits(Bits(channels)),
        lanes(1 << bits),
        channel(threadIdx.x >> bits),
        lane(threadIdx.x & (lanes - 1)),
        has_channel(channel < channels) {}

  __device__ static int Bits(int channels) {
    return min(5, __clz(channels - 1) - __clz(kGroupThreads - 1));
  }

  // Visits the lane's share, and some empty results. `partials` is (the group's channels, chunks).
  template <typename Partial, typename Visit>
  __device__ void ForChunks(const Partial* partials, int chunks, Visit visit) const {
    // With that a warp takes a chunk from each of a large card's processors in one round.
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

// Calls finish(OwnGroup) for the block's share of the groups, between two meetings of all blocks.
template <typename Finish>
__device__ void FinishGroups(const GroupNormProblem& problem, Finish finish) {
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  const unsigned groups = problem.items * problem.groups;
  auto arrival = grid.barrier_arrive();
  // The parameters come while the block waits.
  OwnGroup group(problem, min(blockIdx.x, groups - 1));
  grid.barrier_wait(std::move(arrival));
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < groups; index += gridDim.x) {
    if (index != blockIdx.x) group = OwnGroup(problem, index);
    finish(group);
  }
  grid.sync();
}

}  // namespace stillvox::kernels::group_norm

#endif  // STILLVOX_KERNELS_GROUP_NORM_RESIDENT_CUH_
