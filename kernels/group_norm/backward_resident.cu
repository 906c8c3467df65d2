// The backward pass of a large 16-bit tensor in one launch, whose blocks keep much of x and dy on
// the chip while they wait for the sums.
#include "kernels/group_norm/resident.cuh"

namespace stillvox::kernels::group_norm {
namespace {

// Turns a group's partial sums into its gradient maps. The whole card waits for this.
template <typename T>
__device__ void FinishGroup(const GroupNormProblem& problem, const GroupNormGradients& gradients,
                            const OwnGroup& own, int chunks,
                            const BackwardWorkspace<float>& memory) {
  constexpr int kWarps = kGroupThreads / 32;
  __shared__ double shared[4][kWarps];
  auto* channel_sums = reinterpret_cast<GradientSums<double>*>(gpu::DynamicShared());
  const int count = own.channels.count;
  const float mean = static_cast<const float*>(gradients.mean)[own.index];
  const float variance = static_cast<const float*>(gradients.variance)[own.index];
  const Team team(count);
  GradientSums<double> share;
  team.ForChunks(memory.partials + own.row * chunks, chunks,
                 [&](const GradientSums<float>& part) { share.Merge(part); });
  double merged[] = {share.count, share.centred, share.dz, share.dz_centred};
  SumLanes(merged, team.lanes);
  __syncthreads();
  if (team.has_channel && team.lane == 0) {
    channel_sums[team.channel] = {merged[0], merged[1], merged[2], merged[3]};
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

template <typename F>
__global__ void __launch_bounds__(kGroupThreads, 1)
    GroupNormResidentBackward(const __grid_constant__ GroupNormProblem problem,
                              const __grid_constant__ RingPlan plan, GroupNormGradients gradients,
                              BackwardWorkspace<float> memory) {
  using T = typename F::Element;
  __shared__ ChannelMap<float> table[kTableChannels];
  __shared__ GradientMap<float> gradient_table[kTableChannels];
  const Pieces& pieces = plan.pieces;
  Ring<F, 2> ring(problem, plan, gradients.y);
  for (int turn = 0; turn < ring.turns(); ++turn) {
    const Piece piece = ring.PieceOf(turn);
    const Run run = pieces.RunOf(piece, F::kLast, threadIdx.x);
    const int first =
        FillTable<F>(problem, plan, turn, false, false, [&](int place, int64_t item, int channel) {
          const FetchedChannel fetched(problem, item, channel);
          const unsigned width = ChannelsOf(problem, 0).count;
          const Group group =
              Group::Saved<float>(problem, gradients, item * problem.groups + channel / width);
          table[place] = group.Map<float>(Channel(problem, fetched));
        });
    const LaneMaps<F> maps(table, first + pieces.Column(F::kLast, threadIdx.x) * F::kChannels,
                           problem.silu);
    if (piece.chunk == 0 && threadIdx.x < pieces.tile_channels) {
      const int channel = piece.tile * pieces.tile_channels + threadIdx.x;
      if (channel < problem.channels) {
        memory.maps[piece.item * problem.channels + channel] = table[Place<F>(first + threadIdx.x)];
      }
    }
    float sums[F::kChannels][3] = {};
#pragma unroll 1
    for (int step = 0; step < pieces.steps; ++step) {
      uint4 vectors[2];
      ring.Forwards(vectors);
      if (step < run.steps) maps.AddGradient(vectors[0], vectors[1], sums);
    }
    auto* shared = reinterpret_cast<GradientSums<float>*>(gpu::DynamicShared());
    WritePartial(problem, pieces, piece,
                 ColumnSums<F>(pieces).Gradients(run.steps, problem.silu, sums, shared),
                 memory.partials);
  }
  ring.TurnRound();
  FinishGroups(problem, [&](const OwnGroup& own) {
    FinishGroup<T>(problem, gradients, own, pieces.chunks, memory);
  });

  for (int turn = ring.turns() - 1; turn >= 0; --turn) {
    const Piece piece = ring.PieceOf(turn);
    const Run run = pieces.RunOf(piece, F::kLast, threadIdx.x);
    const int first = pieces.Column(F::kLast, threadIdx.x) * F::kChannels +
                      FillTable<F>(problem, plan, turn, true, turn == ring.turns() - 1,
                                   [&](int place, int64_t item, int channel) {
                                     const int64_t row = item * problem.channels + channel;
                                     table[place] = memory.maps[row];
                                     gradient_table[place] = memory.gradient_maps[row];
                                   });
    const LaneMaps<F> maps(table, first, problem.silu);
    GradientMap<float> gradient_maps[F::kChannels];
#pragma unroll
    for (int i = 0; i < F::kChannels; ++i) gradient_maps[i] = gradient_table[Place<F>(first + i)];
    int64_t vector = run.vector + pieces.steps * pieces.step_vectors;
#pragma unroll 1
    for (int step = pieces.steps - 1; step >= 0; --step) {
      uint4 vectors[2];
      ring.Backwards(vectors);
      vector -= pieces.step_vectors;
      if (step < run.steps) {
        static_cast<uint4*>(gradients.x)[vector] =
            maps.InputGradient(vectors[0], vectors[1], gradient_maps);
      }
    }
  }
  // Left to the last blocks, which never have more pieces than the others.
  for (int64_t c = (gridDim.x - 1 - blockIdx.x) * kGroupThreads + threadIdx.x; c < problem.channels;
       c += gridDim.x * kGroupThreads) {
    WriteAffineGradient<T>(problem, memory.terms, c, gradients);
  }
}

}  // namespace

Status BackwardResident(const GroupNormProblem& problem, const Tiling& tiling,
                        const GroupNormGradients& gradients, void* workspace, CUstream_st* stream) {
  const RingPlan plan(problem, tiling, CurrentCard(), 2);
  WithPackedForm(problem, [&]<typename F>(F) {
    LaunchTogether(GroupNormResidentBackward<F>, GridOf(plan), kResidentSharedBytes, stream,
                   problem, plan, gradients, {problem, tiling, workspace});
  });
  return gpu::LaunchStatus("group norm backward");
}

}  // namespace stillvox::kernels::group_norm
