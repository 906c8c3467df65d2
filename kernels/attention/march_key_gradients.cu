// The gradients of k and v on Hopper. Keys own, so that no two blocks add to the same row.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/march.cuh"

namespace stillvox::kernels::attention {
namespace {

template <typename S>
class SumKeyGradients {
 public:
  __device__ __forceinline__ explicit SumKeyGradients(MarchWarp<S>& warp) : warp_(warp) {}

  __device__ __forceinline__ void Begin() {}
  __device__ __forceinline__ void Settle(const Stage<S>&) {}
  __device__ __forceinline__ bool WeighQuickly(Weights<S> (&)[2]) { return false; }

  // The factors are slopes for q, and weights for d_out.
  __device__ __forceinline__ void Weigh(Dots<S> (&dots)[2], Weights<S> (&factors)[2]) {
    using T = typename S::T;
#pragma unroll
    for (int halo_line = 0; halo_line < S::kHaloLines; ++halo_line) {
      const float4 scalars = warp_.ScalarsOf(halo_line);
      ForEachHalf<S>(halo_line, [&](int half, int line) {
        const float* logits = PairOf<S>(dots[0], half, line);
        const float* pair = PairOf<S>(dots[1], half, line);
        const float first = gpu::Exp2(logits[0] - scalars.x);
        const float second = gpu::Exp2(logits[1] - scalars.z);
        PairOf<S>(factors[0], half, line) =
            gpu::PackPair<T>(first * (pair[0] - scalars.y), second * (pair[1] - scalars.w));
        PairOf<S>(factors[1], half, line) = gpu::PackPair<T>(first, second);
      });
    }
  }

  __device__ __forceinline__ void Conclude() {}
  __device__ __forceinline__ void ScaleSums() {
    gpu::ScaleRows(warp_.sums[0], kScale<S>, kScale<S>);
  }
  __device__ __forceinline__ void End() {}

 private:
  MarchWarp<S>& warp_;
};

template <typename S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    MarchKeyGradientsKernel(const __grid_constant__ MarchArrays<S> arrays,
                            const __grid_constant__ MarchPlan plan,
                            const __grid_constant__ AttentionInputs inputs) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  March<S, SumKeyGradients<S>>(arrays, plan, inputs);
#endif
}

}  // namespace

bool MarchKeyGradients(const BackwardCall& call, const BackwardWorkspace& workspace,
                       cudaStream_t stream) {
  const AttentionInputs& in = call.inputs;
  return WithMarchShape<Pass::kKeyGradients>(call.spec, in.key_mask != nullptr, [&]<typename S>(S) {
    const int width = call.spec.extent[2];
    auto arrays = Describe<S>(call.spec, {in.q, call.gradients.out}, {in.k, in.v},
                              {call.gradients.k, call.gradients.v});
    return arrays &&
           DescribeScalars(call.spec, workspace.query_scalars, width + S::kScalarShift,
                           ScalarPitch(width), S::kHaloLines, 8, arrays->scalars) &&
           LaunchMarch(MarchKeyGradientsKernel<S>, call.spec, arrays, stream, in);
  });
}

}  // namespace stillvox::kernels::attention
