// A block holds one group in registers. Its time is latency, not traffic, and much of that is spent
// fetching instructions, so all loads start at once and the usual case has a short kernel of its
// own.
#include "kernels/group_norm/block.cuh"
#include "kernels/group_norm/one_launch.cuh"

namespace stillvox::kernels::group_norm {
namespace {

constexpr int kParameters = 5;
constexpr int kWarps = kGroupThreads / 32;
// The usual case has no mask, no `pre`, and at most this many vectors a thread.
constexpr int kUsualSteps = 2;

// In the order of Channel's constructor.
__device__ double ReadParameter(const GroupNormProblem& problem, int which, int64_t item,
                                int64_t channel) {
  ChannelVector vector = problem.pre;
  if (which == 1) vector = problem.weight;
  if (which == 2) vector = problem.bias;
  if (which == 3) vector = problem.scale;
  if (which == 4) vector = problem.shift;
  return Read(vector, item, channel, which == 1 ? 1 : 0);
}

// Sums about a centre near the mean, so that they do not cancel.
template <typename Sum>
struct alignas(16) CentredSums {
  Sum count;
  Sum centre;
  Sum distances;
  Sum squares;
};

// The union of the sets that a warp's lanes hold.
template <typename Sum>
__device__ CentredSums<Sum> MergeLanes(const CentredSums<Sum>& own) {
  const Sum count = WarpSum(own.count);
  const Sum centre = WarpSum(own.count * own.centre) / max(count, Sum{1});
  const Sum move = own.centre - centre;
  const Sum distances = own.distances + own.count * move;
  return {count, centre, WarpSum(distances),
          WarpSum(own.squares + move * (own.distances + distances))};
}

// One thread's part of the group.
template <typename F, bool kUsual>
class HeldVectors {
 public:
  using Real = typename F::Real;
  using Sum = GradientReal<typename F::Element>;

  __device__ HeldVectors(const GroupNormProblem& problem, const Lane& lane) : lane_(lane) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step < lane.steps) vectors_[step] = F::Load(problem.x, Element(step));
    }
    const int masked = kUsual || problem.mask == nullptr ? 0 : lane.steps * F::kWidth;
#pragma unroll 1
    for (int n = 0; n < masked; ++n) {
      const int64_t voxel = lane.voxel + n / F::kWidth * lane.voxel_step;
      dead_ |= uint64_t{problem.mask[voxel + (F::kLast ? 0 : n % F::kWidth)] == 0} << n;
    }
  }

  // Of the live values of the whole warp. `pre` has the lane's channels.
  __device__ CentredSums<Sum> MeasureWarp(const Real (&pre)[F::kChannels]) const {
    const auto distance = [&](int slot, Real x, Sum centre) {
      return kUsual ? x - centre : (x - centre) + pre[slot];
    };
    Sum total = 0, distances = 0, squares = 0;
    ForLive([&](int slot, Real x) { total += distance(slot, x, 0); });
    const Sum count = __reduce_add_sync(0xffffffff, lane_.steps * F::kWidth - __popcll(dead_));
    const Sum centre = WarpSum(total) / max(count, Sum{1});
    ForLive([&](int slot, Real x) {
      const Sum one = distance(slot, x, centre);
      distances += one;
      squares += one * one;
    });
    return {count, centre, WarpSum(distances), WarpSum(squares)};
  }

  // `maps` starts at the lane's first channel.
  __device__ void Write(const ChannelMap<Real>* maps, bool silu, void* y) const {
    if (lane_.steps == 0) return;
    ChannelMap<Real> own[F::kChannels];
#pragma unroll
    for (int i = 0; i < F::kChannels; ++i) own[i] = maps[i];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step >= lane_.steps) break;
      typename F::Vector result;
#pragma unroll
      for (int i = 0; i < F::kWidth; ++i) {
        const Real value = F::Output(Value(step, i), own[F::kLast ? i : 0], silu);
        result.values[i] = typename F::Element(IsLive(step, i) ? value : Real{0});
      }
      *reinterpret_cast<typename F::Vector*>(static_cast<typename F::Element*>(y) + Element(step)) =
          result;
    }
  }

 private:
  static constexpr int kSteps = kUsual ? kUsualSteps : kGroupSteps;
  static_assert(kSteps * F::kWidth <= 64, "dead_ has a bit for each value");

  __device__ int64_t Element(int step) const { return lane_.element + step * lane_.element_step; }
  __device__ Real Value(int step, int i) const { return Real(vectors_[step].values[i]); }
  __device__ bool IsLive(int step, int i) const { return !(dead_ >> (step * F::kWidth + i) & 1); }

  template <typename Visit>
  __device__ void ForLive(Visit visit) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step >= lane_.steps) break;
#pragma unroll
      for (int i = 0; i < F::kWidth; ++i) {
        if (IsLive(step, i)) visit(F::kLast ? i : 0, Value(step, i));
      }
    }
  }

  const Lane& lane_;
  typename F::Vector vectors_[kSteps];
  uint64_t dead_ = 0;
};

template <typename F, bool kUsual>
__global__ void __launch_bounds__(kGroupThreads)
    GroupNormSmall(GroupNormProblem problem, Tiling tiling, GroupNormOutputs outputs) {
  using Real = typename F::Real;
  using Sum = GradientReal<typename F::Element>;
  __shared__ double parameters[kThreads][kParameters];
  __shared__ CentredSums<Sum> warps[kWarps];
  __shared__ ChannelMap<Real> maps[kThreads];
  // Both hold already. Knowing them saves the compiler divisions.
  tiling.chunks = 1;
  tiling.width = F::kWidth;
  const Lane lane(problem, tiling, F::kLast, blockIdx.x, threadIdx.x);
  const HeldVectors<F, kUsual> held(problem, lane);

  const int first = lane.tile * tiling.tile_channels;
  const int channels = min(tiling.tile_channels, static_cast<int>(problem.channels) - first);
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < channels * kParameters; i += kGroupThreads) {
    const int c = i / kParameters;
    parameters[c][i % kParameters] = ReadParameter(problem, i % kParameters, lane.item, first + c);
  }
  const int own_first = lane.column * F::kChannels;
  Real pre[F::kChannels] = {};
  if (!kUsual && problem.pre.data != nullptr) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < F::kChannels; ++i) {
      if (lane.steps > 0) pre[i] = parameters[own_first + i][0];
    }
  }

  const unsigned warp = threadIdx.x / 32, in_warp = threadIdx.x % 32;
  const CentredSums<Sum> measured = held.MeasureWarp(pre);
  if (in_warp == 0) warps[warp] = measured;
  __syncthreads();

  if (warp * 32 < channels) {
    const CentredSums<Sum> all = MergeLanes(in_warp < kWarps ? warps[in_warp] : CentredSums<Sum>{});
    const Sum share = 1 / max(all.count, Sum{1});
    const Sum shift = all.distances * share;
    const Sum spread = all.squares * share - shift * shift;
    const double mean = double{all.centre} + shift;
    const double variance = spread < 0 ? 0 : spread;
    if (threadIdx.x < channels) {
      const double* own = parameters[threadIdx.x];
      maps[threadIdx.x] =
          Group(mean, variance, problem.eps).Map<Real>({own[0], own[1], own[2], own[3], own[4]});
    }
    if (threadIdx.x == 0) {
      WriteIfWanted<Real>(outputs.mean, blockIdx.x, mean);
      WriteIfWanted<Real>(outputs.variance, blockIdx.x, variance);
    }
  }
  __syncthreads();
  held.Write(maps + own_first, problem.silu, outputs.y);
}

}  // namespace

Status ForwardSmallGroups(const GroupNormProblem& problem, const Tiling& tiling,
                          const GroupNormOutputs& outputs, CUstream_st* stream) {
  const bool usual =
      problem.mask == nullptr && problem.pre.data == nullptr && tiling.steps <= kUsualSteps;
  WithForm(problem, [&]<typename F>(F) {
    const auto kernel = usual ? GroupNormSmall<F, true> : GroupNormSmall<F, false>;
    kernel<<<problem.items * problem.groups, kGroupThreads, 0, stream>>>(problem, tiling, outputs);
  });
  return gpu::LaunchStatus("group norm");
}

}  // namespace stillvox::kernels::group_norm
