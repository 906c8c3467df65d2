// The gradients of q and of the bias on Hopper.
//
// A logit's gradient, its slope, is weight * (d_out . v - delta), where delta = d_out . out.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/march.cuh"
#include "kernels/attention/march_bias_gradient.cuh"
#include "kernels/attention/query_scalars.cuh"

namespace stillvox::kernels::attention {
namespace {

// The dot product of one of a lane's two rows in two sets of tiles.
template <typename S>
__device__ __forceinline__ float RowDot(const Rows<S>& a, const Rows<S>& b, int half) {
  using T = typename S::T;
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < 8 * S::kTiles; ++i) {
    if (gpu::RowHalfOf(i % 8) != half) continue;
    sums[i % 2] += static_cast<float>(gpu::ElementOf<T>(a[i / 8], i % 8)) *
                   static_cast<float>(gpu::ElementOf<T>(b[i / 8], i % 8));
  }
  return gpu::QuadSum(sums[0] + sums[1]);
}

template <typename S>
__device__ __forceinline__ void SumQueryGradients(March<S>& march, const BackwardCall& call,
                                                  const BackwardWorkspace& workspace) {
  const Column<S>& column = march.column;
  const int width = column.windows.extent[2];
  const BiasGradient<S> bias_gradient(column);
  const bool want_bias = call.gradients.bias != nullptr;
  Rows<S> own[2] = {};  // q and d_out.
  Sums<S> dq[1] = {};
  double log_sum_exp[2] = {};
  float delta[2] = {};
  const auto log2_sum = [&](int half) -> float { return log_sum_exp[half] * std::numbers::log2e; };

  march.Run(
      [&] {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Voxel query = column.OwnerAt(march.z, gpu::TileRow(half));
          log_sum_exp[half] = INFINITY;
          if (column.Exists(query))
            log_sum_exp[half] = __ldg(call.outputs.log_sum_exp + column.IndexOf(query, width));
        }
        Rows<S> out;
        march.Take(own[0], 0);
        march.Take(own[1], 1);
        march.Take(out, 2);
        Clear(dq[0]);
        delta[0] = RowDot<S>(own[1], out, 0);
        delta[1] = RowDot<S>(own[1], out, 1);
      },
      [&](bool active, const auto& idle) {
        Dots<S> dots[2];
        Weights<S> slopes[1];
        march.Multiply(dots, own);
        if (active) {
          const float log2_sums[2] = {log2_sum(0), log2_sum(1)};
          march.MakeLogits(dots[0]);
          Clear(slopes[0]);
#pragma unroll
          for (int i = 0; i < 2 * S::kSeenLines; ++i) {
            const int half = i % 2;
            const float* logits = PairOf<S>(dots[0], half, i / 2);
            float* pair = PairOf<S>(dots[1], half, i / 2);
            pair[0] = gpu::Exp2(logits[0] - log2_sums[half]) * (pair[0] - delta[half]);
            pair[1] = gpu::Exp2(logits[1] - log2_sums[half]) * (pair[1] - delta[half]);
            PairOf<S>(slopes[0], half, i / 2) = gpu::PackPair<typename S::T>(pair[0], pair[1]);
          }
          // In place, the sums cost less than a branch that would part them from the exponentials.
          if (S::kSumsInPlace || want_bias) bias_gradient.Add(march, dots[1], slopes[0]);
        } else {
          idle();
          Clear(slopes[0]);
        }
        march.Blend(dq, slopes, 0);
      },
      [&] {
        gpu::ScaleRows(dq[0], kScale<S>, kScale<S>);
        march.Store(dq);
        const Voxel query = column.OwnerAt(march.z, gpu::WideLane::row());
        if (!column.Exists(query) || gpu::WideLane::piece() != 0) return;
        auto* scalars = static_cast<QueryScalars*>(workspace.query_scalars) +
                        column.IndexOf(query, ScalarPitch(width));
        if (S::kScalarShift > 0 && query[2] == 0) scalars[0] = {};
        scalars[S::kScalarShift] = gpu::WideLane::half() == 0 ? QueryScalars{log2_sum(0), delta[0]}
                                                              : QueryScalars{log2_sum(1), delta[1]};
      });
  if (want_bias) bias_gradient.Store(column, static_cast<float*>(workspace.bias_shares));
}

template <typename S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    MarchQueryGradientsKernel(const __grid_constant__ MarchArrays<S> arrays,
                              const __grid_constant__ MarchPlan plan,
                              const __grid_constant__ BackwardCall call,
                              BackwardWorkspace workspace) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  March<S>::Start(arrays, plan, call.inputs,
                  [&](March<S>& march) { SumQueryGradients(march, call, workspace); });
#endif
}

}  // namespace

int64_t MarchBiasShares(const AttentionSpec& spec) {
  int64_t blocks = 0;
  WithMarchShape<Pass::kQueryGradients>(spec, false, [&]<typename S>(S) {
    blocks = PlanMarch<S>(spec).blocks;
    return true;
  });
  return blocks / spec.heads;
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
