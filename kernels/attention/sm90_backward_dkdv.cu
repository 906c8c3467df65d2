// The dK/dV pass on sm90: dV += P^T dO and dK += dS^T Q. The rows are keys, so no two blocks add to
// the same gradient and no atomics are needed. A warp keeps K, V, dK and dV of 16 keys in
// registers, and each stage brings a plane's halo of Q, dO and SoftmaxStats. sm90_mainloop.cuh
// describes the tiling, the pipeline and shared memory.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/sm90_mainloop.cuh"
#include "kernels/ptx/math.cuh"

namespace stillvox::kernels::attention {
namespace {

template <typename Traits>
class DkDvSoftmax {
 public:
  __device__ __forceinline__ explicit DkDvSoftmax(Consumer<Traits>& warp) : warp_(warp) {}

  __device__ __forceinline__ void BeginRows() {}
  __device__ __forceinline__ void PrepareRows(const PipelineStage<Traits>&) {}
  __device__ __forceinline__ bool TryFastPath(Probs<Traits> (&)[2]) { return false; }

  // From the logits and dP, computes dS, which multiplies Q, and P, which multiplies dO.
  __device__ __forceinline__ void Apply(Scores<Traits> (&scores)[2], Probs<Traits> (&operands)[2]) {
    using T = typename Traits::T;
#pragma unroll
    for (int halo_line = 0; halo_line < Traits::kHaloLines; ++halo_line) {
      const float4 stats = warp_.StatsOf(halo_line);
      ForEachHalf<Traits>(halo_line, [&](int half, int line) {
        const float* logits = PairOf<Traits>(scores[0], half, line);
        const float* pair = PairOf<Traits>(scores[1], half, line);
        const float first = ptx::ex2_approx(logits[0] - stats.x);
        const float second = ptx::ex2_approx(logits[1] - stats.z);
        PairOf<Traits>(operands[0], half, line) =
            ptx::cvt_rn_x2<T>(first * (pair[0] - stats.y), second * (pair[1] - stats.w));
        PairOf<Traits>(operands[1], half, line) = ptx::cvt_rn_x2<T>(first, second);
      });
    }
  }

  __device__ __forceinline__ void FinishRows() {}
  __device__ __forceinline__ void ScaleAccumulators() {
    gpu::ScaleRows(warp_.acc[0], kScale<Traits>, kScale<Traits>);
  }
  __device__ __forceinline__ void EndTile() {}

 private:
  Consumer<Traits>& warp_;
};

template <typename Traits>
__global__ void __launch_bounds__(Traits::kThreads, Traits::kBlocksPerSm)
    Sm90BackwardDkDvKernel(const __grid_constant__ TensorMaps<Traits> maps,
                           const __grid_constant__ Sm90Plan plan,
                           const __grid_constant__ AttentionInputs inputs) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Sm90Mainloop<Traits, DkDvSoftmax<Traits>>(maps, plan, inputs);
#endif
}

}  // namespace

bool Sm90BackwardDkDv(const BackwardCall& call, const BackwardWorkspace& workspace,
                      cudaStream_t stream) {
  const AttentionInputs& in = call.inputs;
  return WithSm90Traits<Pass::kBackwardDkDv>(
      call.spec, in.key_mask != nullptr, [&]<typename Traits>(Traits) {
        const int width = call.spec.extent[2];
        auto maps = MakeTensorMaps<Traits>(call.spec, {in.q, call.gradients.out}, {in.k, in.v},
                                           {call.gradients.k, call.gradients.v});
        return maps &&
               MakeStatsTensorMap(call.spec, workspace.softmax_stats, width + Traits::kStatsShift,
                                  StatsPitch(width), Traits::kHaloLines, 8, maps->stats) &&
               LaunchSm90(Sm90BackwardDkDvKernel<Traits>, call.spec, maps, stream, in);
      });
}

}  // namespace stillvox::kernels::attention
