// The backward pass for any tensor, and the dispatch to the single-launch kernels. One pass over
// the tensor reduces what each channel needs, and a second writes the gradient of x. Small launches
// before, between and after them do the arithmetic of algebra.h.
#include "kernels/group_norm/block.cuh"
#include "kernels/group_norm/launchers.cuh"
#include "kernels/group_norm/passes.h"
#include "kernels/group_norm/workspace.cuh"

namespace stillvox::kernels::group_norm {
namespace {

template <typename Traits, typename Real>
__device__ Real BeforeActivation(bool silu, const ChannelMap<Real>& map, Real centred, Real dy) {
  if (!silu) return dy;
  const Real z = centred * map.gain + map.offset;
  const Real sigmoid = Traits::Sigmoid(z);
  return dy * sigmoid * (1 + z * (1 - sigmoid));
}

template <typename Stored, typename Real>
__global__ void GroupNormRestoreMaps(GroupNormProblem problem, GroupNormGradients gradients,
                                     BackwardWorkspace<Real> memory) {
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row >= memory.rows) return;
  const int64_t item = row / problem.channels;
  const int64_t channel = row % problem.channels;
  const int64_t index = item * problem.groups + channel / ChannelsOf(problem, 0).count;
  const Group group = Group::Saved<Stored>(problem, gradients, index);
  memory.maps[row] = group.Map<Real>(Channel(problem, item, channel));
}

template <typename Traits, typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    GroupNormGradientSums(GroupNormProblem problem, Tiling tiling, const void* dy,
                          BackwardWorkspace<Real> memory) {
  __shared__ GradientSums<Real> shared[kThreads * Traits::kChannels];
  const ThreadSlice slice(problem, tiling, Traits::kChannelsLast, blockIdx.x, threadIdx.x);
  GradientSums<Real> own[Traits::kChannels];
  if (slice.steps > 0) {
    const int64_t row = slice.item * problem.channels + slice.channel;
    ChannelMap<Real> maps[Traits::kChannels];
#pragma unroll
    for (int i = 0; i < Traits::kChannels; ++i) maps[i] = memory.maps[row + i];
    int count = 0;
    ForEachElement<Traits, true>(problem, slice, dy, nullptr, [&](int slot, Real x, Real upstream) {
      const Real centred = x - maps[slot].centre;
      const Real dz = BeforeActivation<Traits>(problem.silu, maps[slot], centred, upstream);
      own[slot].centred += centred;
      own[slot].dz += dz;
      own[slot].dz_centred += dz * centred;
      if (slot == 0) ++count;
    });
#pragma unroll
    for (int i = 0; i < Traits::kChannels; ++i) own[i].count = count;
  }
  MergeRows<Traits>(tiling, slice, own, shared);
  WritePartials(problem, tiling, slice, shared, memory.partials);
}

// One block a group, in which a warp takes a channel at a time.
template <typename T, typename Real>
__global__ void __launch_bounds__(kThreads)
    GroupNormGradientCoefficients(GroupNormProblem problem, GroupNormGradients gradients,
                                  int chunks, BackwardWorkspace<Real> memory) {
  const unsigned groups = problem.groups;
  const int64_t item = blockIdx.x / groups;
  const auto [first, count] = ChannelsOf(problem, blockIdx.x % groups);
  const Group group = Group::Saved<gpu::Accumulator<T>>(problem, gradients, blockIdx.x);
  GroupSums own;
  for (int64_t c = first + threadIdx.x / 32; c < first + count; c += kThreads / 32) {
    const int64_t row = item * problem.channels + c;
    const Channel channel(problem, item, c);
    GradientSums<double> sums;
#pragma unroll 8
    for (int i = threadIdx.x % 32; i < chunks; i += 32)
      sums.Merge(memory.partials[row * chunks + i]);
    sums = {WarpSum(sums.count), WarpSum(sums.centred), WarpSum(sums.dz), WarpSum(sums.dz_centred)};
    if (threadIdx.x % 32 == 0) {
      memory.sums[row] = sums;
      own.Add(channel, sums);
    }
  }
  double totals[4] = {own.count, own.centred, own.dz, own.dz_centred};
  // Its barriers also make `memory.sums` visible to the block.
  BlockSum(totals);
  for (int64_t c = first + threadIdx.x; c < first + count; c += kThreads) {
    const int64_t row = item * problem.channels + c;
    memory.terms[row] = FinishChannel<T>(group, {totals[0], totals[1], totals[2], totals[3]},
                                         Channel(problem, item, c), memory.sums[row], gradients,
                                         row, memory.gradient_maps[row]);
  }
}

template <typename Traits, typename Real>
__global__ void __launch_bounds__(kThreads, 2)
    GroupNormInputGradient(GroupNormProblem problem, Tiling tiling, const void* dy, void* dx,
                           BackwardWorkspace<Real> memory) {
  // In reverse, to start on what the reduction has left in L2.
  const ThreadSlice slice(problem, tiling, Traits::kChannelsLast, gridDim.x - 1 - blockIdx.x,
                          threadIdx.x);
  if (slice.steps == 0) return;
  const int64_t row = slice.item * problem.channels + slice.channel;
  ChannelMap<Real> maps[Traits::kChannels];
  GradientMap<Real> gradient_maps[Traits::kChannels];
#pragma unroll
  for (int i = 0; i < Traits::kChannels; ++i) {
    maps[i] = memory.maps[row + i];
    gradient_maps[i] = memory.gradient_maps[row + i];
  }
  ForEachElement<Traits, true>(problem, slice, dy, dx, [&](int slot, Real x, Real upstream) {
    const Real centred = x - maps[slot].centre;
    const Real dz = BeforeActivation<Traits>(problem.silu, maps[slot], centred, upstream);
    return dz * maps[slot].gain +
           (centred * gradient_maps[slot].slope + gradient_maps[slot].constant);
  });
}

template <typename T, typename Real>
__global__ void GroupNormAffineGradients(GroupNormProblem problem, GroupNormGradients gradients,
                                         BackwardWorkspace<Real> memory) {
  const int64_t channel = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (channel < problem.channels) {
    WriteAffineGradient<T>(problem, memory.terms, channel, gradients);
  }
}

}  // namespace

size_t BackwardWorkspaceBytes(const GroupNormProblem& problem) {
  return gpu::WithType(problem.type, [&]<typename T>(T) {
    return BackwardWorkspace<GradientReal<T>>(problem, FinestTiling(problem), nullptr).bytes();
  });
}

Status BackwardOnCuda(const GroupNormProblem& problem, const GroupNormGradients& gradients,
                      void* workspace, CUstream_st* stream) {
  if (problem.items > 0) {
    const DeviceLimits device = CurrentDeviceLimits();
    if (const std::optional<Tiling> small = PackedGroupTiling(problem, device)) {
      return Sm80BackwardPerGroup(problem, *small, gradients, workspace, stream);
    }
    if (const std::optional<Tiling> persistent = PersistentTiling(problem, device)) {
      return Sm80BackwardPersistent(problem, *persistent, gradients, workspace, stream);
    }
  }
  WithTraits(problem, [&]<typename Input>(Input) {
    using Stored = typename Input::Real;
    using Real = GradientReal<typename Input::Element>;
    using Traits = KernelTraits<typename Input::Element, Input::kChannelsLast, Input::kWidth, Real>;
    const BackwardWorkspace<Real> memory(problem, ReduceTiling(problem), workspace);
    const Tiling sum = ReduceTiling(problem);
    const Tiling map = ApplyTiling(problem);
    const auto launch = [&](auto kernel, int64_t blocks, auto... arguments) {
      if (blocks > 0) kernel<<<blocks, kThreads, 0, stream>>>(problem, arguments..., memory);
    };
    launch(GroupNormRestoreMaps<Stored, Real>, CeilDiv<int64_t>(memory.rows, kThreads), gradients);
    launch(GroupNormGradientSums<Traits, Real>, problem.items * sum.blocks_per_item(), sum,
           gradients.y);
    launch(GroupNormGradientCoefficients<typename Traits::Element, Real>,
           problem.items * problem.groups, gradients, sum.chunks);
    launch(GroupNormInputGradient<Traits, Real>, problem.items * map.blocks_per_item(), map,
           gradients.y, gradients.x);
    if (gradients.weight != nullptr || gradients.bias != nullptr) {
      launch(GroupNormAffineGradients<typename Traits::Element, Real>,
             CeilDiv<int64_t>(problem.channels, kThreads), gradients);
    }
  });
  return gpu::LaunchStatus("group norm backward");
}

}  // namespace stillvox::kernels::group_norm
