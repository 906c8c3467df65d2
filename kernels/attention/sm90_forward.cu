// The forward pass on sm90: S = Q K^T, online softmax, O += P V. A warp keeps Q and O of 16 queries
// in registers, and each stage of the TMA pipeline brings a plane's halo of K and V.
// sm90_mainloop.cuh describes the tiling, the pipeline and shared memory.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/sm90_mainloop.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/compiler_fence.cuh"
#include "kernels/ptx/ld_st.cuh"
#include "kernels/ptx/math.cuh"

namespace stillvox::kernels::attention {
namespace {

// The online softmax, in base 2, of a lane's two rows. Keys arrive a plane at a time.
//
// The row maximum is lazy: `row_max_` is some logit that the row has seen, and is raised only when
// a probability would leave the range of float16. Nearly every step therefore needs no maximum, no
// shuffle and no rescaling of O, only a test of the row sums, which are needed anyway.
template <typename Traits>
class OnlineSoftmax {
 public:
  __device__ __forceinline__ OnlineSoftmax(Consumer<Traits>& warp, double* log_sum_exp)
      : warp_(warp), log_sum_exp_(log_sum_exp) {}

  __device__ __forceinline__ void BeginRows() {
    // Finite even when divided by the scale, so that a masked key has a probability of 0 and not
    // NaN.
    row_max_[0] = row_max_[1] = -5e37F;
    row_sum_[0] = row_sum_[1] = 0;
    has_max_ = false;
  }

  __device__ __forceinline__ void PrepareRows(const PipelineStage<Traits>&) {}

  // Starts the score accumulators at minus the row maximum, which saves the subtractions. If that
  // maximum proves too low, the caller repeats the GEMM.
  __device__ __forceinline__ bool TryFastPath(Probs<Traits> (&probs)[1]) {
    if (!has_max_) return false;
    Scores<Traits> logits;
#pragma unroll
    for (int e = 0; e < 8 * Traits::kNTiles; ++e) logits[e / 8].at[e % 8] = seed_[e % 4];
    warp_.GemmQK(logits, 0);
    warp_.MakeLogits(logits);
    return Exponentiate<true>(logits, {0, 0}, probs[0]);
  }

  __device__ __forceinline__ void Apply(Scores<Traits> (&logits)[1], Probs<Traits> (&probs)[1]) {
    if constexpr (Traits::kUsesWgmma) {
      // Any logit will do as the first maximum, and every row sees some of these lines.
      constexpr Range kLines = {Traits::kHalfLines - 1, Traits::kShift
                                                            ? Traits::kHaloLines - Traits::kRadius
                                                            : Traits::kWindow};
      if (!has_max_) {
        row_max_[0] = fmaxf(row_max_[0], MaxOfLines(logits[0], 0, kLines));
        row_max_[1] = fmaxf(row_max_[1], MaxOfLines(logits[0], 1, kLines));
      }
      has_max_ = true;
      if (__builtin_expect(Exponentiate<true>(logits[0], row_max_, probs[0]), 1)) return;
    }
    UpdateMax(logits[0]);
    Exponentiate<false>(logits[0], row_max_, probs[0]);
  }

  __device__ __forceinline__ void FinishRows() {
    const float row_sums[2] = {gpu::QuadSum(row_sum_[0]), gpu::QuadSum(row_sum_[1])};
    // A row sum is 0 if no key is live, and otherwise at least about 1.
#pragma unroll
    for (int half = 0; half < 2; ++half)
      row_sum_[half] = __fdividef(1, fmaxf(row_sums[half], 1e-30F));
    if (log_sum_exp_ == nullptr) return;
    const WorkTile<Traits>& tile = warp_.tile;
    const Voxel query = tile.RowVoxel(warp_.z, gpu::VectorLane::row());
    const bool second = gpu::VectorLane::half() == 1;
    const float row_sum = second ? row_sums[1] : row_sums[0];
    const float lse_log2 = (second ? row_max_[1] : row_max_[0]) + __log2f(fmaxf(row_sum, 1e-30F));
    ptx::st_global_b64_if(tile.Exists(query) & (gpu::VectorLane::vector() == 0),
                          log_sum_exp_ + tile.IndexOf(query, tile.windows.extent[2]),
                          (row_sum == 0 ? INFINITY : lse_log2) * std::numbers::ln2);
  }

  __device__ __forceinline__ void ScaleAccumulators() {
    gpu::ScaleRows(warp_.acc[0], row_sum_[0], row_sum_[1]);
  }
  __device__ __forceinline__ void EndTile() {}

 private:
  // The largest of a row's logits in some of the lines that it sees.
  __device__ __forceinline__ static float MaxOfLines(Scores<Traits>& logits, int half,
                                                     Range lines) {
    const float* first = PairOf<Traits>(logits, half, lines.begin);
    float tops[2] = {first[0], first[1]};
#pragma unroll
    for (int i = 2 * lines.begin + 2; i < 2 * lines.end; ++i) {
      tops[i % 2] = fmaxf(tops[i % 2], PairOf<Traits>(logits, half, i / 2)[i % 2]);
    }
    return gpu::QuadMax(fmaxf(tops[0], tops[1]));
  }

  __device__ __forceinline__ void UpdateMax(Scores<Traits>& logits) {
    float rescale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float new_max =
          fmaxf(row_max_[half], MaxOfLines(logits, half, {0, Traits::kSeenLines}));
      rescale[half] = ptx::ex2_approx(row_max_[half] - new_max);
      row_sum_[half] *= rescale[half];
      row_max_[half] = new_max;
    }
    gpu::ScaleRows(warp_.acc[0], rescale[0], rescale[1]);
    has_max_ = true;
#pragma unroll
    for (int e = 0; e < 4 && !Traits::kUsesWgmma; ++e) {
      seed_[e] = row_max_[gpu::RowHalfOf(e)] * (-1 / kLog2Scale<Traits>);
      ptx::fence_operand(seed_[e]);
    }
  }

  // Computes P and adds it to the row sums. If kChecked and a sum in the warp is too large for
  // float16, it leaves the row sums alone and returns false.
  template <bool kChecked>
  __device__ __forceinline__ bool Exponentiate(Scores<Traits>& logits, const float (&subtrahend)[2],
                                               Probs<Traits>& probs) {
    constexpr float kLargestSum = 32768;
    float sums[2];
#pragma unroll
    for (int i = 0; i < 2 * Traits::kSeenLines; ++i) {
      const int half = i % 2;
      const float* pair = PairOf<Traits>(logits, half, i / 2);
      const float first = ptx::ex2_approx(pair[0] - subtrahend[half]);
      const float second = ptx::ex2_approx(pair[1] - subtrahend[half]);
      sums[half] = i < 2 ? first + second : sums[half] + (first + second);
      PairOf<Traits>(probs, half, i / 2) = ptx::cvt_rn_x2<typename Traits::T>(first, second);
    }
    if (kChecked && !__all_sync(gpu::kFullMask, sums[0] + sums[1] <= kLargestSum)) return false;
    row_sum_[0] += sums[0];
    row_sum_[1] += sums[1];
    return true;
  }

  Consumer<Traits>& warp_;
  double* const log_sum_exp_;
  int has_max_ = false;
  float row_max_[2] = {};
  float seed_[4] = {};     // Minus the row maxima, as the initial value of the score accumulators.
  float row_sum_[2] = {};  // Over this lane's columns. After FinishRows, 1 over the whole row's.
};

template <typename Traits>
__global__ void __launch_bounds__(Traits::kThreads, Traits::kBlocksPerSm)
    Sm90ForwardKernel(const __grid_constant__ TensorMaps<Traits> maps,
                      const __grid_constant__ Sm90Plan plan,
                      const __grid_constant__ ForwardCall call) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Sm90Mainloop<Traits, OnlineSoftmax<Traits>>(maps, plan, call.inputs, call.outputs.log_sum_exp);
#endif
}

}  // namespace

bool Sm90Forward(const ForwardCall& call, cudaStream_t stream) {
  const AttentionInputs& in = call.inputs;
  return WithSm90Traits<Pass::kForward>(
      call.spec, in.key_mask != nullptr, [&]<typename Traits>(Traits) {
        return LaunchSm90(
            Sm90ForwardKernel<Traits>, call.spec,
            MakeTensorMaps<Traits>(call.spec, {in.k, in.v}, {in.q}, {call.outputs.out}), stream,
            call);
      });
}

}  // namespace stillvox::kernels::attention
