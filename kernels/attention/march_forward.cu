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
class Attend {
 public:
  __device__ __forceinline__ Attend(MarchWarp<S>& warp, double* log_sum_exp)
      : warp_(warp), log_sum_exp_(log_sum_exp) {}

  __device__ __forceinline__ void Begin() {
    // Finite even when divided by the scale, so that a blocked key has a weight of 0 and not NaN.
    peak_[0] = peak_[1] = -5e37F;
    total_[0] = total_[1] = 0;
    has_peak_ = false;
  }

  __device__ __forceinline__ void Settle(const Stage<S>&) {}

  // On its own, a warp can start its dots from the peak, and redo them if that was too low.
  __device__ __forceinline__ bool WeighQuickly(Weights<S> (&weights)[1]) {
    if (!has_peak_) return false;
    Dots<S> logits;
#pragma unroll
    for (int e = 0; e < 8 * S::kChunks; ++e) logits[e / 8].at[e % 8] = seed_[e % 4];
    warp_.AddDots(logits, 0);
    warp_.MakeLogits(logits);
    return Exponentiate<true>(logits, {0, 0}, weights[0]);
  }

  __device__ __forceinline__ void Weigh(Dots<S> (&logits)[1], Weights<S> (&weights)[1]) {
    if constexpr (S::kInGroups) {
      // Any logit will do for a start, and every row sees some of these lines.
      constexpr Range kLines = {S::kHalfLines - 1,
                                S::kShift ? S::kHaloLines - S::kRadius : S::kWindow};
      if (!has_peak_) {
        peak_[0] = fmaxf(peak_[0], Top(logits[0], 0, kLines));
        peak_[1] = fmaxf(peak_[1], Top(logits[0], 1, kLines));
      }
      has_peak_ = true;
      if (__builtin_expect(Exponentiate<true>(logits[0], peak_, weights[0]), 1)) return;
    }
    RaisePeak(logits[0]);
    Exponentiate<false>(logits[0], peak_, weights[0]);
  }

  __device__ __forceinline__ void Conclude() {
    const float totals[2] = {gpu::QuadSum(total_[0]), gpu::QuadSum(total_[1])};
    // A total is 0, or else about 1 at the least.
#pragma unroll
    for (int half = 0; half < 2; ++half) total_[half] = __fdividef(1, fmaxf(totals[half], 1e-30F));
    if (log_sum_exp_ == nullptr) return;
    const Column<S>& column = warp_.column;
    const Voxel query = column.OwnerAt(warp_.z, gpu::WideLane::row());
    const bool second = gpu::WideLane::half() == 1;
    const float total = second ? totals[1] : totals[0];
    const float log2_sum = (second ? peak_[1] : peak_[0]) + __log2f(fmaxf(total, 1e-30F));
    StoreIf(column.Exists(query) & (gpu::WideLane::piece() == 0),
            log_sum_exp_ + column.IndexOf(query, column.windows.extent[2]),
            (total == 0 ? INFINITY : log2_sum) * std::numbers::ln2);
  }

  __device__ __forceinline__ void ScaleSums() {
    gpu::ScaleRows(warp_.sums[0], total_[0], total_[1]);
  }
  __device__ __forceinline__ void End() {}

 private:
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

  __device__ __forceinline__ void RaisePeak(Dots<S>& logits) {
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(peak_[half], Top(logits, half, {0, S::kSeenLines}));
      shrink[half] = gpu::Exp2(peak_[half] - raised);
      total_[half] *= shrink[half];
      peak_[half] = raised;
    }
    gpu::ScaleRows(warp_.sums[0], shrink[0], shrink[1]);
    has_peak_ = true;
#pragma unroll
    for (int e = 0; e < 4 && !S::kInGroups; ++e) {
      seed_[e] = peak_[gpu::RowHalfOf(e)] * (-1 / kLog2Scale<S>);
      asm volatile("" : "+f"(seed_[e]));
    }
  }

  // Makes the weights and counts them, unless kChecked and one in the warp is out of range.
  template <bool kChecked>
  __device__ __forceinline__ bool Exponentiate(Dots<S>& logits, const float (&less)[2],
                                               Weights<S>& weights) {
    constexpr float kLargestSum = 32768;
    float sums[2];
#pragma unroll
    for (int i = 0; i < 2 * S::kSeenLines; ++i) {
      const int half = i % 2;
      const float* pair = PairOf<S>(logits, half, i / 2);
      const float first = gpu::Exp2(pair[0] - less[half]);
      const float second = gpu::Exp2(pair[1] - less[half]);
      sums[half] = i < 2 ? first + second : sums[half] + (first + second);
      PairOf<S>(weights, half, i / 2) = gpu::PackPair<typename S::T>(first, second);
    }
    if (kChecked && !__all_sync(gpu::kWholeWarp, sums[0] + sums[1] <= kLargestSum)) return false;
    total_[0] += sums[0];
    total_[1] += sums[1];
    return true;
  }

  MarchWarp<S>& warp_;
  double* const log_sum_exp_;
  int has_peak_ = false;
  float peak_[2] = {};
  float seed_[4] = {};   // The peaks as the start of a tile of dots.
  float total_[2] = {};  // Over this lane's columns. Once concluded, 1 over that of the row.
};

template <typename S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    MarchForwardKernel(const __grid_constant__ MarchArrays<S> arrays,
                       const __grid_constant__ MarchPlan plan,
                       const __grid_constant__ ForwardCall call) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  March<S, Attend<S>>(arrays, plan, call.inputs, call.outputs.log_sum_exp);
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
