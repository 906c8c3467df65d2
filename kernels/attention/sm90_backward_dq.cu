// The dQ pass on sm90, which also gives the bias gradient and the SoftmaxStats for the dK/dV pass.
//
//   dS = P * (dO V^T - delta), where delta = dot(dO, O);  dQ += dS K
//
// A warp keeps Q, dO and dQ of 16 queries in registers, and each stage brings a plane's halo of K
// and V. sm90_mainloop.cuh describes the tiling, the pipeline and shared memory.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/sm90_bias_gradient.cuh"
#include "kernels/attention/sm90_mainloop.cuh"
#include "kernels/attention/softmax_stats.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/ld_st.cuh"
#include "kernels/ptx/math.cuh"

namespace stillvox::kernels::attention {
namespace {

template <typename Traits>
class DqSoftmax {
 public:
  using T = typename Traits::T;

  __device__ __forceinline__ DqSoftmax(Consumer<Traits>& warp, const BackwardCall& call,
                                       const BackwardWorkspace& workspace)
      : warp_(warp), tile_(warp.tile), call_(call), workspace_(workspace), bias_gradient_(tile_) {}

  __device__ __forceinline__ void BeginRows() {
    const Voxel query = tile_.RowVoxel(warp_.z, gpu::VectorLane::row());
    log_sum_exp_ = ptx::ld_global_nc_if(
        tile_.Exists(query), call_.outputs.log_sum_exp + tile_.IndexOf(query, width()), INFINITY);
  }

  __device__ __forceinline__ void PrepareRows(const PipelineStage<Traits>& stage) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < Traits::kHeadFragments; ++i) {
      const OperandFragment d_out = warp_.LoadRowFragment(stage, 1, i);
      const OperandFragment out = warp_.LoadRowFragment(stage, 2, i);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        sums[e % 4] += static_cast<float>(gpu::ElementOf<T>(d_out, e)) *
                       static_cast<float>(gpu::ElementOf<T>(out, e));
      }
    }
    const float lse_log2 = log_sum_exp_ * std::numbers::log2e;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      queries_[half] = {__shfl_sync(gpu::kFullMask, lse_log2, half, 4),
                        gpu::QuadSum(sums[2 * half] + sums[2 * half + 1])};
    }
    const Voxel query = tile_.RowVoxel(warp_.z, gpu::VectorLane::row());
    auto* stats = static_cast<SoftmaxStats*>(workspace_.softmax_stats) +
                  tile_.IndexOf(query, StatsPitch(width()));
    // Two lanes have each query. The second of those at a line's start clears the padding.
    const bool pads = gpu::VectorLane::vector() == 1;
    const float delta = gpu::VectorLane::half() == 0 ? +queries_[0].delta : +queries_[1].delta;
    ptx::st_global_b64_if(
        tile_.Exists(query) & (!pads | ((Traits::kStatsShift > 0) & (query[2] == 0))),
        stats + (pads ? 0 : Traits::kStatsShift), {pads ? 0 : lse_log2, pads ? 0 : delta});
  }

  __device__ __forceinline__ bool TryFastPath(Probs<Traits> (&)[1]) { return false; }

  __device__ __forceinline__ void Apply(Scores<Traits> (&scores)[2], Probs<Traits> (&d_scores)[1]) {
    const auto totals = bias_gradient_.Fetch(warp_);
#pragma unroll
    for (int i = 0; i < 2 * Traits::kSeenLines; ++i) {
      const SoftmaxStats& query = queries_[i % 2];
      const float* logits = PairOf<Traits>(scores[0], i % 2, i / 2);
      float* pair = PairOf<Traits>(scores[1], i % 2, i / 2);
      pair[0] = ptx::ex2_approx(logits[0] - query.lse_log2) * (pair[0] - query.delta);
      pair[1] = ptx::ex2_approx(logits[1] - query.lse_log2) * (pair[1] - query.delta);
      PairOf<Traits>(d_scores[0], i % 2, i / 2) = ptx::cvt_rn_x2<T>(pair[0], pair[1]);
    }
    // Accumulating in place costs less than a branch, which would stop it overlapping the
    // exponentials.
    if (Traits::kSumsInPlace || wants_bias())
      bias_gradient_.Add(warp_, totals, scores[1], d_scores[0]);
  }

  __device__ __forceinline__ void FinishRows() {}
  __device__ __forceinline__ void ScaleAccumulators() {
    gpu::ScaleRows(warp_.acc[0], kScale<Traits>, kScale<Traits>);
  }

  __device__ __forceinline__ void EndTile() {
    if (wants_bias()) bias_gradient_.Store(tile_, static_cast<float*>(workspace_.bias_partials));
  }

 private:
  __device__ __forceinline__ int width() const { return tile_.windows.extent[2]; }
  __device__ __forceinline__ bool wants_bias() const { return call_.gradients.bias != nullptr; }

  Consumer<Traits>& warp_;
  const WorkTile<Traits>& tile_;
  const BackwardCall& call_;
  const BackwardWorkspace& workspace_;
  const BiasGradient<Traits> bias_gradient_;
  double log_sum_exp_ = 0;  // Of the query in row VectorLane::row.
  SoftmaxStats queries_[2] = {};
};

template <typename Traits>
__global__ void __launch_bounds__(Traits::kThreads, Traits::kBlocksPerSm)
    Sm90BackwardDqKernel(const __grid_constant__ TensorMaps<Traits> maps,
                         const __grid_constant__ Sm90Plan plan,
                         const __grid_constant__ BackwardCall call,
                         const __grid_constant__ BackwardWorkspace workspace) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Sm90Mainloop<Traits, DqSoftmax<Traits>>(maps, plan, call.inputs, call, workspace);
#endif
}

}  // namespace

int64_t Sm90BiasPartials(const AttentionSpec& spec) {
  int64_t tiles = 0;
  WithSm90Traits<Pass::kBackwardDq>(spec, false, [&]<typename Traits>(Traits) {
    tiles = MakeSm90Plan<Traits>(spec).count;
    return true;
  });
  return tiles / spec.heads;
}

bool Sm90BackwardDq(const BackwardCall& call, const BackwardWorkspace& workspace,
                    cudaStream_t stream) {
  const AttentionInputs& in = call.inputs;
  return WithSm90Traits<Pass::kBackwardDq>(
      call.spec, in.key_mask != nullptr, [&]<typename Traits>(Traits) {
        const auto maps = MakeTensorMaps<Traits>(call.spec, {in.k, in.v},
                                                 {in.q, call.gradients.out, call.outputs.out},
                                                 {call.gradients.q});
        return LaunchSm90(Sm90BackwardDqKernel<Traits>, call.spec, maps, stream, call, workspace);
      });
}

}  // namespace stillvox::kernels::attention
