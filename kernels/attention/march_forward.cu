// The forward pass on Hopper.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/march.cuh"

namespace stillvox::kernels::attention {
namespace {

// A softmax in base 2 over the two rows of a lane, whose keys arrive a plane at a time.
//
// Weights are relative to `peak`, a logit that the row has seen. It need not be the largest, so
// long as no weight leaves the range of float16. Nearly every plane thus needs no maximum, no
// shuffle and no rescaling: only a look at sums that are needed anyway.
template <typename S>
struct PlaneSoftmax {
  // The largest of a row's logits in some of the lines that it sees.
  __device__ __forceinline__ static float Top(Dots<S>& logits, int half, Range lines) {
    const float* first = PairOf<S>(logits, half, lines.begin);
    float tops[2] = {first[0], first[1]};
#pragma unroll
    for (int i = 2 * lines.begin + 2; i < 2 * lines.end; ++i) {
      tops[i % 2] = fmaxf(tops[i % 2], PairOf<S>(logits, half, i / 2)[i % 2]);
    }
    return gpu::QuadMax(fmaxf(tops[0], tops[1]));
  }

  __device__ __forceinline__ void RaisePeak(Dots<S>& logits, Sums<S>& out) {
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(peak[half], Top(logits, half, {0, S::kSeenLines}));
      shrink[half] = gpu::Exp2(peak[half] - raised);
      total[half] *= shrink[half];
      peak[half] = raised;
    }
    gpu::ScaleRows(out, shrink[0], shrink[1]);
  }

  // Returns whether all the warp's weights are in range.
  __device__ __forceinline__ bool Weigh(Dots<S>& logits, float first_peak, float second_peak,
                                        Weights<S>& weights) {
    constexpr float kLargestSum = 32768;
#pragma unroll
    for (int i = 0; i < 2 * S::kSeenLines; ++i) {
      const int half = i % 2;
      const float* pair = PairOf<S>(logits, half, i / 2);
      const float first = gpu::Exp2(pair[0] - (half == 0 ? first_peak : second_peak));
      const float second = gpu::Exp2(pair[1] - (half == 0 ? first_peak : second_peak));
      newest[half] = i < 2 ? first + second : newest[half] + (first + second);
      PairOf<S>(weights, half, i / 2) = gpu::PackPair<typename S::T>(first, second);
    }
    return __all_sync(gpu::kWholeWarp, newest[0] + newest[1] <= kLargestSum);
  }

  __device__ __forceinline__ void Accept() {
    total[0] += newest[0];
    total[1] += newest[1];
    has_peak = true;
  }

  // Finite even when divided by the scale, so that a blocked key has a weight of 0 and not NaN.
  float peak[2] = {-5e37F, -5e37F};
  int has_peak = false;
  // Sums over this lane's columns.
  float newest[2];
  float total[2] = {};
};

template <typename S>
__device__ __forceinline__ void Attend(March<S>& march, double* log_sum_exp) {
  Rows<S> q[1] = {};
  Sums<S> out[1] = {};
  PlaneSoftmax<S> softmax;
  float seed[4] = {};

  const auto weigh_in_group = [&](Dots<S>& logits, Weights<S>& weights) {
    march.MakeLogits(logits);
    if (!softmax.has_peak) {
      // Any logit will do for a start, and with cut windows every row sees these lines.
      constexpr Range kLines = {S::kHalfLines - 1,
                                S::kShift ? S::kHaloLines - S::kRadius : S::kWindow};
#pragma unroll
      for (int half = 0; half < 2; ++half)
        softmax.peak[half] = fmaxf(softmax.peak[half], softmax.Top(logits, half, kLines));
    }
    if (__builtin_expect(softmax.Weigh(logits, softmax.peak[0], softmax.peak[1], weights), 1))
      return;
    softmax.RaisePeak(logits, out[0]);
    softmax.Weigh(logits, softmax.peak[0], softmax.peak[1], weights);
  };

  // On its own, a warp can start its dots from the peak, and redo them if that was too low.
  const auto weigh_alone = [&](Weights<S>& weights) {
    Dots<S> logits[1];
    if (softmax.has_peak) {
#pragma unroll
      for (int e = 0; e < 8 * S::kChunks; ++e) logits[0][e / 8].at[e % 8] = seed[e % 4];
      march.AddDots(logits[0], q[0], 0);
      march.MakeLogits(logits[0]);
      if (softmax.Weigh(logits[0], 0, 0, weights)) return;
    }
    march.Multiply(logits, q);
    march.MakeLogits(logits[0]);
    softmax.RaisePeak(logits[0], out[0]);
    softmax.Weigh(logits[0], softmax.peak[0], softmax.peak[1], weights);
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      seed[e] = softmax.peak[gpu::RowHalfOf(e)] * (-1 / kLog2Scale<S>);
      asm volatile("" : "+f"(seed[e]));
    }
  };

  march.Run(
      [&] {
        march.Take(q[0], 0);
        Clear(out[0]);
        softmax = {};
      },
      [&](bool active, const auto& idle) {
        Weights<S> weights[1];
        if constexpr (S::kInGroups) {
          Dots<S> dots[1];
          march.Multiply(dots, q);
          if (active) {
            Clear(weights[0]);
            weigh_in_group(dots[0], weights[0]);
            softmax.Accept();
          } else {
            idle();
            Clear(weights[0]);
          }
        } else {
          Clear(weights[0]);
          weigh_alone(weights[0]);
          softmax.Accept();
        }
        march.Blend(out, weights, 1);
      },
      [&] {
        // A total is 0, or else about 1 at the least.
        const float totals[2] = {gpu::QuadSum(softmax.total[0]), gpu::QuadSum(softmax.total[1])};
        gpu::ScaleRows(out[0], __fdividef(1, fmaxf(totals[0], 1e-30F)),
                       __fdividef(1, fmaxf(totals[1], 1e-30F)));
        march.Store(out);
        if (log_sum_exp == nullptr) return;
        const Voxel query = march.column.OwnerAt(march.z, gpu::WideLane::row());
        const bool second = gpu::WideLane::half() == 1;
        const float total = second ? totals[1] : totals[0];
        const float log2_sum =
            total == 0 ? INFINITY : (second ? softmax.peak[1] : softmax.peak[0]) + __log2f(total);
        if (march.column.Exists(query) && gpu::WideLane::piece() == 0) {
          log_sum_exp[march.column.IndexOf(query, march.column.windows.extent[2])] =
              log2_sum * std::numbers::ln2;
        }
      });
}

template <typename S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    MarchForwardKernel(const __grid_constant__ MarchArrays<S> arrays,
                       const __grid_constant__ MarchPlan plan,
                       const __grid_constant__ ForwardCall call) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  March<S>::Start(arrays, plan, call.inputs,
                  [&](March<S>& march) { Attend(march, call.outputs.log_sum_exp); });
#endif
}

}  // namespace

bool MarchForward(const ForwardCall& call, cudaStream_t stream) {
  const AttentionInputs& in = call.inputs;
  return WithMarchShape<Pass::kForward>(call.spec, in.key_mask != nullptr, [&]<typename S>(S) {
    return LaunchMarch(MarchForwardKernel<S>, call.spec,
                       Describe<S>(call.spec, {in.k, in.v}, {in.q}, {call.outputs.out}), stream,
                       call);
  });
}

}  // namespace stillvox::kernels::attention
