// The backward pass of small 16-bit groups in one launch. A block holds a group in shared memory,
// and the blocks meet once, to sum the gradients of weight and bias over the items.
#include <cooperative_groups.h>

#include "kernels/group_norm/sums.cuh"

namespace stillvox::kernels::group_norm {
namespace {

template <typename F>
__device__ void BackwardOfGroup(const GroupNormProblem& problem, const Pieces& pieces,
                                const GroupNormGradients& gradients, unsigned index,
                                AffineGradient* terms) {
  __shared__ ChannelMap<float> table[kSmallGroupChannels];
  __shared__ GradientMap<float> gradient_table[kSmallGroupChannels];
  __shared__ GradientSums<float> parts[kSmallGroupChannels * kGroupThreads / 32];
  uint4* held = reinterpret_cast<uint4*>(gpu::DynamicShared()) + threadIdx.x;
  const Piece piece = pieces.At(index);
  const Run run = pieces.RunOf(piece, F::kLast, threadIdx.x);
#pragma unroll 1
  for (int step = 0; step < run.steps; ++step) {
    const int64_t vector = run.vector + step * pieces.step_vectors;
    gpu::CopyAsync16(held + 2 * step * blockDim.x, static_cast<const uint4*>(problem.x) + vector,
                     true);
    gpu::CopyAsync16(held + (2 * step + 1) * blockDim.x,
                     static_cast<const uint4*>(gradients.y) + vector, true);
  }
  gpu::CommitCopies();

  // In the first warp, lane c looks after channel c.
  const int64_t own = piece.tile * pieces.tile_channels + threadIdx.x;
  const bool has_channel = threadIdx.x < pieces.tile_channels && own < problem.channels;
  Channel channel(0, 0, 0, 0, 0);
  Group group(0, 0, 0);
  if (has_channel) {
    const FetchedChannel fetched(problem, piece.item, own);
    group = Group::Saved<float>(problem, gradients, index);
    channel = Channel(problem, fetched);
    table[Place<F>(threadIdx.x)] = group.Map<float>(channel);
  }
  __syncthreads();
  const int first = pieces.Column(F::kLast, threadIdx.x) * F::kChannels;
  const LaneMaps<F> maps(table, first, problem.silu);
  float lane_sums[F::kChannels][3] = {};
  gpu::WaitForCopies();
#pragma unroll 1
  for (int step = 0; step < run.steps; ++step) {
    maps.AddGradient(held[2 * step * blockDim.x], held[(2 * step + 1) * blockDim.x], lane_sums);
  }
  GradientSums<double> sums;
  sums.Merge(ColumnSums<F>(pieces).Gradients(run.steps, problem.silu, lane_sums, parts));

  if (threadIdx.x < 32) {
    GroupSums total;
    total.Add(channel, sums);
    double values[] = {total.count, total.centred, total.dz, total.dz_centred};
    SumLanes(values, pieces.tile_channels);
    total = {values[0], values[1], values[2], values[3]};
    const int64_t row = piece.item * problem.channels + own;
    if (has_channel) {
      terms[row] = FinishChannel<typename F::Element>(group, total, channel, sums, gradients, row,
                                                      gradient_table[threadIdx.x]);
    }
  }
  __syncthreads();
  GradientMap<float> gradient_maps[F::kChannels];
#pragma unroll
  for (int i = 0; i < F::kChannels; ++i) gradient_maps[i] = gradient_table[first + i];
#pragma unroll 1
  for (int step = 0; step < run.steps; ++step) {
    auto* dx = static_cast<uint4*>(gradients.x) + run.vector + step * pieces.step_vectors;
    *dx = maps.InputGradient(held[2 * step * blockDim.x], held[(2 * step + 1) * blockDim.x],
                             gradient_maps);
  }
}

template <typename F>
__global__ void __launch_bounds__(kGroupThreads, 1)
    GroupNormSmallBackward(GroupNormProblem problem, Pieces pieces, GroupNormGradients gradients,
                           AffineGradient* terms) {
  for (unsigned group = blockIdx.x; group < static_cast<unsigned>(problem.items * problem.groups);
       group += gridDim.x) {
    BackwardOfGroup<F>(problem, pieces, gradients, group, terms);
  }
  if (gradients.weight == nullptr && gradients.bias == nullptr) return;
  cooperative_groups::this_grid().sync();
  for (int64_t c = blockIdx.x * blockDim.x + threadIdx.x; c < problem.channels;
       c += gridDim.x * blockDim.x) {
    WriteAffineGradient<typename F::Element>(problem, terms, c, gradients);
  }
}

}  // namespace

Status BackwardSmallGroups(const GroupNormProblem& problem, const Tiling& tiling,
                           const GroupNormGradients& gradients, void* workspace,
                           CUstream_st* stream) {
  const int threads = tiling.columns * tiling.rows;
  const gpu::Grid grid = {static_cast<unsigned>(problem.items * problem.groups), threads,
                          tiling.steps * threads * 32};
  WithPackedForm(problem, [&]<typename F>(F) {
    LaunchTogether(GroupNormSmallBackward<F>, grid, kSmallGroupSharedBytes, stream, problem,
                   Pieces(problem, tiling), gradients, static_cast<AffineGradient*>(workspace));
  });
  return gpu::LaunchStatus("group norm backward");
}

}  // namespace stillvox::kernels::group_norm
