// The forward pass of a large 16-bit tensor in one launch, whose blocks keep much of it on the chip
// while they wait for its statistics.
#include "kernels/group_norm/resident.cuh"

namespace stillvox::kernels::group_norm {
namespace {

// Thread c gets the moments of channel c in the lane's piece.
template <typename F>
__device__ Moments<float> MeasurePiece(const Pieces& pieces, const Run& run, Ring<F, 1>& ring) {
  // Distances from the first value of the warp's part of a column, and their squares. They cancel
  // no more than the data vary.
  float pivot[F::kChannels];
  float sums[F::kChannels][2] = {};
#pragma unroll 1
  for (int step = 0; step < pieces.steps; ++step) {
    uint4 vector[1];
    ring.Forwards(vector);
    Unpacked<F> x(vector[0]);
    if (step == 0) {
#pragma unroll
      for (int i = 0; i < F::kChannels; ++i) {
        pivot[i] =
            __shfl_sync(0xffffffff, x[i], F::kLast ? pieces.Column(F::kLast, threadIdx.x) : 0);
      }
    }
    if (step >= run.steps) continue;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int slot = F::kLast ? i : 0;
      const float distance = x[i] - pivot[slot];
      sums[slot][0] += distance;
      sums[slot][1] += distance * distance;
    }
  }

  const ColumnSums<F> columns(pieces);
  auto* shared = reinterpret_cast<Moments<float>*>(gpu::DynamicShared());
  float count = run.steps * (8 / F::kChannels);
  columns.AddLanes(count, sums);
  const float share = __frcp_rn(max(count, 1.0F));
  columns.Share(shared, [&](int i) {
    const float shift = sums[i][0] * share;
    return Moments<float>{count, count == 0 ? 0 : pivot[i] + shift,
                          sums[i][1] - sums[i][0] * shift};
  });
  if (threadIdx.x >= pieces.tile_channels) return {};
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

// Turns a group's partial moments into its maps. The whole card waits for this.
__device__ void FinishGroup(const GroupNormProblem& problem, const GroupNormOutputs& outputs,
                            const OwnGroup& own, int chunks,
                            const ForwardWorkspace<float>& memory) {
  constexpr int kWarps = kGroupThreads / 32;
  __shared__ double shared[3][kWarps];
  const int count = own.channels.count;
  const Moments<float>* partials = memory.partials + own.row * chunks;
  // The count, and distances from this and their squares, for which float64 has digits to spare.
  const float pivot = partials->mean;
  double sums[3] = {};
  const Team team(count);
  const Fetched pre(problem.pre, own.item, own.channels.first + min(team.channel, count - 1));
  team.ForChunks(partials, chunks, [&](const Moments<float>& part) {
    const double distance = (part.mean - double{pivot}) + pre.Value(problem.pre);
    sums[0] += part.count;
    sums[1] += part.count * distance;
    sums[2] += part.m2 + part.count * distance * distance;
  });
  SumWarps(sums, shared, count);
  if (threadIdx.x >= count) return;
  const double share = 1 / sums[0];
  const double shift = sums[1] * share;
  const double spread = sums[2] * share - shift * shift;
  const double variance = spread < 0 ? 0 : spread;
  memory.maps[own.row + threadIdx.x] =
      Group(pivot + shift, variance, problem.eps).Map<float>(Channel(problem, own.parameters));
  if (threadIdx.x == 0) {
    WriteIfWanted<float>(outputs.mean, own.index, pivot + shift);
    WriteIfWanted<float>(outputs.variance, own.index, variance);
  }
}

template <typename F>
__global__ void __launch_bounds__(kGroupThreads, 1)
    GroupNormResident(const __grid_constant__ GroupNormProblem problem,
                      const __grid_constant__ RingPlan plan, GroupNormOutputs outputs,
                      ForwardWorkspace<float> memory) {
  __shared__ ChannelMap<float> table[kTableChannels];
  const Pieces& pieces = plan.pieces;
  Ring<F, 1> ring(problem, plan, nullptr);
  for (int turn = 0; turn < ring.turns(); ++turn) {
    const Piece piece = ring.PieceOf(turn);
    const Run run = pieces.RunOf(piece, F::kLast, threadIdx.x);
    WritePartial(problem, pieces, piece, MeasurePiece(pieces, run, ring), memory.partials);
  }
  ring.TurnRound();
  FinishGroups(problem, [&](const OwnGroup& own) {
    FinishGroup(problem, outputs, own, pieces.chunks, memory);
  });

  for (int turn = ring.turns() - 1; turn >= 0; --turn) {
    const Piece piece = ring.PieceOf(turn);
    const Run run = pieces.RunOf(piece, F::kLast, threadIdx.x);
    const int first = FillTable<F>(problem, plan, turn, true, turn == ring.turns() - 1,
                                   [&](int place, int64_t item, int channel) {
                                     table[place] = memory.maps[item * problem.channels + channel];
                                   });
    const LaneMaps<F> maps(table, first + pieces.Column(F::kLast, threadIdx.x) * F::kChannels,
                           problem.silu);
    int64_t vector = run.vector + pieces.steps * pieces.step_vectors;
#pragma unroll 1
    for (int step = pieces.steps - 1; step >= 0; --step) {
      uint4 x[1];
      ring.Backwards(x);
      vector -= pieces.step_vectors;
      if (step < run.steps) static_cast<uint4*>(outputs.y)[vector] = maps.Output(x[0]);
    }
  }
}

}  // namespace

Status ForwardResident(const GroupNormProblem& problem, const Tiling& tiling,
                       const GroupNormOutputs& outputs, void* workspace, CUstream_st* stream) {
  const RingPlan plan(problem, tiling, CurrentCard(), 1);
  WithPackedForm(problem, [&]<typename F>(F) {
    LaunchTogether(GroupNormResident<F>, GridOf(plan), kResidentSharedBytes, stream, problem, plan,
                   outputs, {problem, tiling, workspace});
  });
  return gpu::LaunchStatus("group norm");
}

}  // namespace stillvox::kernels::group_norm
