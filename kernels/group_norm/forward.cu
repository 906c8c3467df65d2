// The forward pass for any tensor, in three launches: moments for each chunk, coefficients for each
// channel, then the output. It hands over to a one-launch kernel where there is one.
#include "kernels/group_norm/block.cuh"
#include "kernels/group_norm/one_launch.cuh"
#include "kernels/group_norm/passes.h"
#include "kernels/group_norm/workspace.cuh"

namespace stillvox::kernels::group_norm {
namespace {

template <typename F>
__device__ void MeasureTile(const GroupNormProblem& problem, const Tiling& tiling, const Lane& lane,
                            Moments<typename F::Real>* shared) {
  using Real = typename F::Real;
  // Sums of distances from the thread's own first value, which cancel no more than the data vary.
  Real pivot[F::kChannels] = {};
  Real sum[F::kChannels] = {};
  Real squares[F::kChannels] = {};
  int count = 0;
  Walk<F>(problem, lane, nullptr, nullptr, [&](int slot, Real x, Real) {
    if (count == 0) pivot[slot] = x;
    const Real distance = x - pivot[slot];
    sum[slot] += distance;
    squares[slot] += distance * distance;
    if (slot == F::kChannels - 1) ++count;
  });
  const Real share = count == 0 ? 0 : Real{1} / count;
  Moments<Real> own[F::kChannels];
#pragma unroll
  for (int i = 0; i < F::kChannels; ++i) {
    const Real shift = sum[i] * share;
    own[i] = {static_cast<Real>(count), pivot[i] + shift, squares[i] - sum[i] * shift};
  }
  MergeRows<F>(tiling, lane, own, shared);
}

// Turns the partial moments of group `index`, laid out as (its channels, chunks), into a map for
// each of its channels.
template <typename Real>
__device__ void FinishGroup(const GroupNormProblem& problem, const GroupNormOutputs& outputs,
                            int index, const Moments<Real>* partials, int chunks,
                            ChannelMap<Real>* maps) {
  const int item = index / static_cast<int>(problem.groups);
  const auto [first, count] = ChannelsOf(problem, index % static_cast<int>(problem.groups));
  const unsigned parts = count * chunks;
  const auto mean_of = [&, first = first](unsigned i) {
    if (problem.pre.data == nullptr) return static_cast<double>(partials[i].mean);
    return partials[i].mean + Read(problem.pre, item, first + i / chunks);
  };
  // Read early, so that the wait for it passes during the sums.
  const Channel own(problem, item, first + min(int64_t{threadIdx.x}, count - 1));

  double totals[2] = {};
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < parts; i += blockDim.x) {
    totals[0] += partials[i].count;
    totals[1] += partials[i].count * mean_of(i);
  }
  BlockSum(totals);
  const double share = totals[0] == 0 ? 0 : 1 / totals[0];
  const double mean = totals[1] * share;
  double m2[1] = {};
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < parts; i += blockDim.x) {
    const double distance = mean_of(i) - mean;
    m2[0] += partials[i].m2 + partials[i].count * distance * distance;
  }
  BlockSum(m2);

  const double variance = m2[0] < 0 ? 0 : m2[0] * share;
  if (threadIdx.x == 0) {
    WriteIfWanted<Real>(outputs.mean, index, mean);
    WriteIfWanted<Real>(outputs.variance, index, variance);
  }
  for (int64_t c = threadIdx.x; c < count; c += blockDim.x) {
    const Group group(mean, variance, problem.eps);
    maps[c] = group.Map<Real>(c == threadIdx.x ? own : Channel(problem, item, first + c));
  }
}

template <typename F>
__global__ void __launch_bounds__(kThreads, 4)
    GroupNormMoments(GroupNormProblem problem, Tiling tiling, Moments<typename F::Real>* partials) {
  __shared__ Moments<typename F::Real> shared[kThreads * F::kChannels];
  const Lane lane(problem, tiling, F::kLast, blockIdx.x, threadIdx.x);
  MeasureTile<F>(problem, tiling, lane, shared);
  WritePartials(problem, tiling, lane, shared, partials);
}

template <typename Real>
__global__ void __launch_bounds__(512)
    GroupNormCoefficients(GroupNormProblem problem, GroupNormOutputs outputs,
                          const Moments<Real>* partials, int chunks, ChannelMap<Real>* maps) {
  const unsigned groups = problem.groups;
  const int64_t row =
      blockIdx.x / groups * problem.channels + ChannelsOf(problem, blockIdx.x % groups).first;
  FinishGroup(problem, outputs, blockIdx.x, partials + row * chunks, chunks, maps + row);
}

template <typename F>
__global__ void __launch_bounds__(kThreads, 4)
    GroupNormApply(GroupNormProblem problem, Tiling tiling,
                   const ChannelMap<typename F::Real>* maps, void* y) {
  // In reverse, to start on what the first pass has left in L2.
  const Lane lane(problem, tiling, F::kLast, gridDim.x - 1 - blockIdx.x, threadIdx.x);
  if (lane.steps == 0) return;
  using Real = typename F::Real;
  ChannelMap<Real> own[F::kChannels];
#pragma unroll
  for (int i = 0; i < F::kChannels; ++i) {
    own[i] = maps[lane.item * problem.channels + lane.channel + i];
  }
  Walk<F>(problem, lane, nullptr, y,
          [&](int slot, Real x, Real) { return F::Output(x, own[slot], problem.silu); });
}

}  // namespace

size_t ForwardWorkspaceBytes(const GroupNormProblem& problem) {
  return gpu::WithType(problem.type, [&]<typename T>(T) {
    return ForwardWorkspace<gpu::Accumulator<T>>(problem, FinestTiling(problem), nullptr).bytes();
  });
}

Status ForwardOnCuda(const GroupNormProblem& problem, const GroupNormOutputs& outputs,
                     void* workspace, CUstream_st* stream) {
  const Card card = CurrentCard();
  if (const std::optional<Tiling> packed = PackedGroupTiling(problem, card)) {
    return ForwardSmallPacked(problem, *packed, outputs, stream);
  }
  if (const std::optional<Tiling> small = GroupTiling(problem)) {
    return ForwardSmallGroups(problem, *small, outputs, stream);
  }
  if (const std::optional<Tiling> resident = ResidentTiling(problem, card)) {
    return ForwardResident(problem, *resident, outputs, workspace, stream);
  }
  const int64_t groups = problem.items * problem.groups;
  WithForm(problem, [&]<typename F>(F) {
    const ForwardWorkspace<typename F::Real> memory(problem, SumTiling(problem), workspace);
    const Tiling sum = SumTiling(problem);
    const Tiling map = MapTiling(problem);
    GroupNormMoments<F><<<problem.items * sum.blocks_per_item(), kThreads, 0, stream>>>(
        problem, sum, memory.partials);
    GroupNormCoefficients<<<groups, 512, 0, stream>>>(problem, outputs, memory.partials, sum.chunks,
                                                      memory.maps);
    GroupNormApply<F><<<problem.items * map.blocks_per_item(), kThreads, 0, stream>>>(
        problem, map, memory.maps, outputs.y);
  });
  return gpu::LaunchStatus("group norm");
}

}  // namespace stillvox::kernels::group_norm
