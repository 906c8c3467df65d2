// The forward pass on sm80: S = Q K^T, online softmax, O += P V. A warp keeps Q and O of its
// patches in registers, and K and V pass through two cp.async stages. sm80_mainloop.cuh describes
// the tiling, the pipeline and shared memory.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/sm80_mainloop.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/math.cuh"

namespace stillvox::kernels::attention {
namespace {

// The online softmax, in base 2, of a lane's two rows. Keys arrive an N tile at a time.
//
// The row maximum is lazy: `row_max` is some logit that the row has seen, and is raised only when a
// probability would leave the range of float16. Nearly every N tile therefore needs no maximum, no
// shuffle and no rescaling of O, only a test of the row sums, which are needed anyway.
struct OnlineSoftmax {
  static constexpr float kLargestSum = 32768;

  // Turns scores into probabilities, and returns the larger of the two rows' sums.
  template <bool kFused>
  __device__ __forceinline__ float Exponentiate(AccumFragment& fragment, float scale) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float top = row_max[gpu::RowHalfOf(e)];
      fragment.at[e] = ptx::ex2_approx(kFused ? fmaf(fragment.at[e], scale, -top)
                                              : __fmul_rn(fragment.at[e], scale) - top);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* row = fragment.at + 2 * half;
      tile_sum[half] = (row[0] + row[1]) + (row[4] + row[5]);
    }
    return fmaxf(tile_sum[0], tile_sum[1]);
  }

  template <int kHeadFragments>
  __device__ __forceinline__ void UpdateMax(const AccumFragment& scores, float scale,
                                            AccumFragment (&out)[kHeadFragments]) {
    float rescale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* row = scores.at + 2 * half;
      const float top = gpu::QuadMax(fmaxf(fmaxf(row[0], row[1]), fmaxf(row[4], row[5])));
      const float new_max = fmaxf(row_max[half], __fmul_rn(top, scale));
      rescale[half] = ptx::ex2_approx(row_max[half] - new_max);
      row_sum[half] *= rescale[half];
      row_max[half] = new_max;
    }
    gpu::ScaleRows(out, rescale[0], rescale[1]);
  }

  __device__ __forceinline__ void AddToRowSums() {
    row_sum[0] += tile_sum[0];
    row_sum[1] += tile_sum[1];
  }

  // Finite, so that a masked key has a probability of 0 and not NaN.
  float row_max[2] = {-3e38F, -3e38F};
  // Sums over this lane's columns.
  float tile_sum[2];
  float row_sum[2] = {};
};

template <typename T, int kHeadSize, bool kMasked>
__global__ void __maxnreg__(TuningFor(Pass::kForward, kHeadSize).registers)
    Sm80ForwardKernel(const __grid_constant__ ForwardCall call,
                      const __grid_constant__ Sm80Plan plan) {
  using Mainloop = Sm80Mainloop<T, kHeadSize, Pass::kForward, kMasked>;
  constexpr int kPatches = Mainloop::kPatches;
  Mainloop mainloop(plan, call.spec, call.inputs, call.inputs.k, call.inputs.v);
  const float scale = mainloop.log2_scale();

  for (; mainloop.HasTile(); mainloop.NextTile()) {
    typename Mainloop::RowFragments q;
    mainloop.LoadRows(q, call.inputs.q);
    gpu::TransposeQuads(q);
    typename Mainloop::Accumulators out = {};
    OnlineSoftmax softmax[kPatches];

    mainloop.Run(
        [&](const auto& n_tile, const auto& bias) {
          AccumFragment probs[kPatches];
          n_tile.LoadBias(probs, bias);
          n_tile.GemmQK(probs, q, Operand::kKOrQ);
          float largest = 0;
#pragma unroll
          for (int p = 0; p < kPatches; ++p) {
            largest = fmaxf(largest, softmax[p].template Exponentiate<true>(probs[p], scale));
          }
          if (__builtin_expect(__any_sync(gpu::kFullMask, largest > OnlineSoftmax::kLargestSum),
                               0)) {
            // Repeating Q K^T here spares the fast path the registers to keep the scores. The
            // barrier stops the compiler from keeping the bias in registers instead.
            __syncwarp();
            n_tile.LoadBias(probs, bias);
            n_tile.GemmQK(probs, q, Operand::kKOrQ);
#pragma unroll
            for (int p = 0; p < kPatches; ++p) {
              softmax[p].UpdateMax(probs[p], scale, out[p]);
              // Without an FMA, the maximum's own probability is exactly 1, however large the
              // logit.
              softmax[p].template Exponentiate<false>(probs[p], scale);
            }
          }
#pragma unroll
          for (int p = 0; p < kPatches; ++p) softmax[p].AddToRowSums();
          n_tile.GemmPV(out, probs, Operand::kVOrDo);
        },
        [](const auto&) {});

#pragma unroll
    for (int p = 0; p < kPatches; ++p) {
      const float row_sums[2] = {gpu::QuadSum(softmax[p].row_sum[0]),
                                 gpu::QuadSum(softmax[p].row_sum[1])};
      const auto inverse = [](float row_sum) { return row_sum == 0 ? 0 : __fdividef(1, row_sum); };
      gpu::ScaleRows(out[p], inverse(row_sums[0]), inverse(row_sums[1]));
      const auto query = mainloop.LaneRow(p);
      if (call.outputs.log_sum_exp != nullptr && query.exists && gpu::VectorLane::vector() == 0) {
        const bool second = gpu::VectorLane::half() == 1;
        const float row_sum = second ? row_sums[1] : row_sums[0];
        const float row_max = second ? softmax[p].row_max[1] : softmax[p].row_max[0];
        call.outputs.log_sum_exp[query.index] =
            row_sum == 0 ? INFINITY : (row_max + __log2f(row_sum)) * std::numbers::ln2;
      }
    }
    mainloop.Store(out, call.outputs.out);
  }
}

}  // namespace

void Sm80Forward(const ForwardCall& call, const Sm80Plan& plan, cudaStream_t stream) {
  WithKernelTypes(call.spec, [&]<typename T, int kHeadSize>() {
    gpu::Launch(call.inputs.key_mask ? Sm80ForwardKernel<T, kHeadSize, true>
                                     : Sm80ForwardKernel<T, kHeadSize, false>,
                GridOf(plan), stream, call, plan);
  });
}

}  // namespace stillvox::kernels::attention
