// The gradients of q and of the bias on Hopper.
//
// A logit's gradient, its slope, is weight * (d_out . v - delta), where delta = d_out . out.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/march.cuh"
#include "kernels/attention/march_bias_gradient.cuh"
#include "kernels/attention/query_scalars.cuh"

namespace stillvox::kernels::attention {
namespace {

template <typename S>
class SumQueryGradients {
 public:
  using T = typename S::T;

  __device__ __forceinline__ SumQueryGradients(MarchWarp<S>& warp, const BackwardCall& call,
                                               const BackwardWorkspace& workspace)
      : warp_(warp),
        column_(warp.column),
        call_(call),
        workspace_(workspace),
        bias_gradient_(column_) {}

  __device__ __forceinline__ void Begin() {
    const Voxel query = column_.OwnerAt(warp_.z, gpu::WideLane::row());
    log_sum_exp_ = LoadIf(column_.Exists(query),
                          call_.outputs.log_sum_exp + column_.IndexOf(query, width()), INFINITY);
  }

  __device__ __forceinline__ void Settle(const Stage<S>& stage) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < S::kTiles; ++i) {
      const PackedTile d_out = warp_.OwnerTile(stage, 1, i);
      const PackedTile out = warp_.OwnerTile(stage, 2, i);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        sums[e % 4] += static_cast<float>(gpu::ElementOf<T>(d_out, e)) *
                       static_cast<float>(gpu::ElementOf<T>(out, e));
      }
    }
    const float log2_sum = log_sum_exp_ * std::numbers::log2e;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      queries_[half] = {__shfl_sync(gpu::kWholeWarp, log2_sum, half, 4),
                        gpu::QuadSum(sums[2 * half] + sums[2 * half + 1])};
    }
    const Voxel query = column_.OwnerAt(warp_.z, gpu::WideLane::row());
    auto* scalars = static_cast<QueryScalars*>(workspace_.query_scalars) +
                    column_.IndexOf(query, ScalarPitch(width()));
    // Two lanes have each query. The second of those at a line's start clears the padding.
    const bool pads = gpu::WideLane::piece() == 1;
    const float delta = gpu::WideLane::half() == 0 ? +queries_[0].delta : +queries_[1].delta;
    StoreIf(column_.Exists(query) & (!pads | ((S::kScalarShift > 0) & (query[2] == 0))),
            scalars + (pads ? 0 : S::kScalarShift), {pads ? 0 : log2_sum, pads ? 0 : delta});
  }

  __device__ __forceinline__ bool WeighQuickly(Weights<S> (&)[1]) { return false; }

  __device__ __forceinline__ void Weigh(Dots<S> (&dots)[2], Weights<S> (&slopes)[1]) {
    const auto totals = bias_gradient_.Fetch(warp_);
#pragma unroll
    for (int i = 0; i < 2 * S::kSeenLines; ++i) {
      const QueryScalars& query = queries_[i % 2];
      const float* logits = PairOf<S>(dots[0], i % 2, i / 2);
      float* pair = PairOf<S>(dots[1], i % 2, i / 2);
      pair[0] = gpu::Exp2(logits[0] - query.log2_sum) * (pair[0] - query.delta);
      pair[1] = gpu::Exp2(logits[1] - query.log2_sum) * (pair[1] - query.delta);
      PairOf<S>(slopes[0], i % 2, i / 2) = gpu::PackPair<T>(pair[0], pair[1]);
    }
    // In place, the sums cost less than a branch that would part them from the exponentials.
    if (S::kSumsInPlace || wants_bias()) bias_gradient_.Add(warp_, totals, dots[1], slopes[0]);
  }

  __device__ __forceinline__ void Conclude() {}
  __device__ __forceinline__ void ScaleSums() {
    gpu::ScaleRows(warp_.sums[0], kScale<S>, kScale<S>);
  }

  __device__ __forceinline__ void End() {
    if (wants_bias()) bias_gradient_.Store(column_, static_cast<float*>(workspace_.bias_shares));
  }

 private:
  __device__ __forceinline__ int width() const { return column_.windows.extent[2]; }
  __device__ __forceinline__ bool wants_bias() const { return call_.gradients.bias != nullptr; }

  MarchWarp<S>& warp_;
  const Column<S>& column_;
  const BackwardCall& call_;
  const BackwardWorkspace& workspace_;
  const BiasGradient<S> bias_gradient_;
  double log_sum_exp_ = 0;  // Of the query in row WideLane::row.
  QueryScalars queries_[2] = {};
};

template <typename S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    MarchQueryGradientsKernel(const __grid_constant__ MarchArrays<S> arrays,
                              const __grid_constant__ MarchPlan plan,
                              const __grid_constant__ BackwardCall call,
                              const __grid_constant__ BackwardWorkspace workspace) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  March<S, SumQueryGradients<S>>(arrays, plan, call.inputs, call, workspace);
#endif
}

}  // namespace

int64_t MarchBiasShares(const AttentionSpec& spec) {
  int64_t columns = 0;
  WithMarchShape<Pass::kQueryGradients>(spec, false, [&]<typename S>(S) {
    columns = PlanMarch<S>(spec).count;
    return true;
  });
  return columns / spec.heads;
}

bool MarchQueryGradients(const BackwardCall& call, const BackwardWorkspace& workspace,
                         cudaStream_t stream) {
  const AttentionInputs& in = call.inputs;
  return WithMarchShape<Pass::kQueryGradients>(
      call.spec, in.key_mask != nullptr, [&]<typename S>(S) {
        const auto arrays =
            Describe<S>(call.spec, {in.k, in.v}, {in.q, call.gradients.out, call.outputs.out},
                        {call.gradients.q});
        return LaunchMarch(MarchQueryGradientsKernel<S>, call.spec, arrays, stream, call,
                           workspace);
      });
}

}  // namespace stillvox::kernels::attention
