// The forward pass for any tensor, and the dispatch to the single-launch kernels. It takes three
// launches: moments for each chunk, coefficients for each channel, then the output.
#include "kernels/group_norm/block.cuh"
#include "kernels/group_norm/launchers.cuh"
#include "kernels/group_norm/passes.h"
#include "kernels/group_norm/workspace.cuh"

namespace stillvox::kernels::group_norm {
namespace {

template <typename Traits>
__device__ void MeasureTile(const GroupNormProblem& problem, const Tiling& tiling,
                            const ThreadSlice& slice, Moments<typename Traits::Real>* shared) {
  using Real = typename Traits::Real;
  // Sums of distances from the thread's own first value, which cancel no more than the data vary.
  Real pivot[Traits::kChannels] = {};
  Real sum[Traits::kChannels] = {};
  Real squares[Traits::kChannels] = {};
  int count = 0;
  ForEachElement<Traits>(problem, slice, nullptr, nullptr, [&](int slot, Real x, Real) {
    if (count == 0) pivot[slot] = x;
    const Real distance = x - pivot[slot];
    sum[slot] += distance;
    squares[slot] += distance * distance;
    if (slot == Traits::kChannels - 1) ++count;
  });
  const Real inv_count = count == 0 ? 0 : Real{1} / count;
  Moments<Real> own[Traits::kChannels];
#pragma unroll
  for (int i = 0; i < Traits::kChannels; ++i) {
    const Real shift = sum[i] * inv_count;
    own[i] = {static_cast<Real>(count), pivot[i] + shift, squares[i] - sum[i] * shift};
  }
  MergeRows<Traits>(tiling, slice, own, shared);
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
  const double inv_count = totals[0] == 0 ? 0 : 1 / totals[0];
  const double mean = totals[1] * inv_count;
  double m2[1] = {};
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < parts; i += blockDim.x) {
    const double distance = mean_of(i) - mean;
    m2[0] += partials[i].m2 + partials[i].count * distance * distance;
  }
  BlockSum(m2);

  const double variance = m2[0] < 0 ? 0 : m2[0] * inv_count;
  if (threadIdx.x == 0) {
    WriteIfWanted<Real>(outputs.mean, index, mean);
    WriteIfWanted<Real>(outputs.variance, index, variance);
  }
  for (int64_t c = threadIdx.x; c < count; c += blockDim.x) {
    const Group group(mean, variance, problem.eps);
    maps[c] = group.Map<Real>(c == threadIdx.x ? own : Channel(problem, item, first + c));
  }
}

template <typename Traits>
__global__ void __launch_bounds__(kThreads, 4)
    GroupNormMoments(GroupNormProblem problem, Tiling tiling,
                     Moments<typename Traits::Real>* partials) {
  __shared__ Moments<typename Traits::Real> shared[kThreads * Traits::kChannels];
  const ThreadSlice slice(problem, tiling, Traits::kChannelsLast, blockIdx.x, threadIdx.x);
  MeasureTile<Traits>(problem, tiling, slice, shared);
  WritePartials(problem, tiling, slice, shared, partials);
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

template <typename Traits>
__global__ void __launch_bounds__(kThreads, 4)
    GroupNormApply(GroupNormProblem problem, Tiling tiling,
                   const ChannelMap<typename Traits::Real>* maps, void* y) {
  // In reverse, to start on what the first pass has left in L2.
  const ThreadSlice slice(problem, tiling, Traits::kChannelsLast, gridDim.x - 1 - blockIdx.x,
                          threadIdx.x);
  if (slice.steps == 0) return;
  using Real = typename Traits::Real;
  ChannelMap<Real> own[Traits::kChannels];
#pragma unroll
  for (int i = 0; i < Traits::kChannels; ++i) {
    own[i] = maps[slice.item * problem.channels + slice.channel + i];
  }
  ForEachElement<Traits>(problem, slice, nullptr, y, [&](int slot, Real x, Real) {
    return Traits::Output(x, own[slot], problem.silu);
  });
}

}  // namespace

size_t ForwardWorkspaceBytes(const GroupNormProblem& problem) {
  return gpu::WithType(problem.type, [&]<typename T>(T) {
    return ForwardWorkspace<gpu::Accumulator<T>>(problem, FinestTiling(problem), nullptr).bytes();
  });
}

Status ForwardOnCuda(const GroupNormProblem& problem, const GroupNormOutputs& outputs,
                     void* workspace, CUstream_st* stream) {
  const DeviceLimits device = CurrentDeviceLimits();
  if (const std::optional<Tiling> packed = PackedGroupTiling(problem, device)) {
    return Sm80ForwardPerGroup(problem, *packed, outputs, stream);
  }
  if (const std::optional<Tiling> small = GroupTiling(problem)) {
    return SimtForwardPerGroup(problem, *small, outputs, stream);
  }
  if (const std::optional<Tiling> persistent = PersistentTiling(problem, device)) {
    return Sm80ForwardPersistent(problem, *persistent, outputs, workspace, stream);
  }
  const int64_t groups = problem.items * problem.groups;
  WithTraits(problem, [&]<typename Traits>(Traits) {
    const ForwardWorkspace<typename Traits::Real> memory(problem, ReduceTiling(problem), workspace);
    const Tiling sum = ReduceTiling(problem);
    const Tiling map = ApplyTiling(problem);
    GroupNormMoments<Traits><<<problem.items * sum.blocks_per_item(), kThreads, 0, stream>>>(
        problem, sum, memory.partials);
    GroupNormCoefficients<<<groups, 512, 0, stream>>>(problem, outputs, memory.partials, sum.chunks,
                                                      memory.maps);
    GroupNormApply<Traits><<<problem.items * map.blocks_per_item(), kThreads, 0, stream>>>(
        problem, map, memory.maps, outputs.y);
  });
  return gpu::LaunchStatus("group norm");
}

}  // namespace stillvox::kernels::group_norm
