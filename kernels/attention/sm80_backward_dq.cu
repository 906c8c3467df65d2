// The dQ pass on sm80, which also gives the bias gradient and the SoftmaxStats for the dK/dV pass.
//
//   dS = P * (dO V^T - delta), where delta = dot(dO, O);  dQ += dS K
//
// A warp keeps Q, dO and dQ in registers, and K and V pass through two cp.async stages.
// sm80_mainloop.cuh describes the tiling, the pipeline and shared memory.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/sm80_mainloop.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/mma.cuh"

namespace stillvox::kernels::attention {
namespace {

// Sums a block's dS by tap, in a fixed order and without atomics.
//
// Within one plane of keys, a query has each tap at most once. Each patch therefore has a (tap,
// query) matrix in shared memory, to which lanes scatter dS without collisions. At the end of the
// plane, an MMA with a matrix of ones sums its rows into the warp's own totals.
template <typename T, int kPatches>
class BiasGradient {
 public:
  __device__ __forceinline__ explicit BiasGradient(const Sm80Plan& plan)
      : plan_(plan), memory_(gpu::Uniform(MemoryOf(gpu::WarpIndex()))) {}

  __device__ __forceinline__ void Clear() const {
    for (int i = 16 * gpu::LaneIndex(); i < plan_.bias_gradient_bytes; i += 16 * 32) {
      *reinterpret_cast<uint4*>(memory_ + i) = {};
    }
  }

  // Does nothing if the gradient is not wanted, without a branch.
  __device__ __forceinline__ void Record(const int (&bias_offset)[8],
                                         const AccumFragment (&d_scores)[kPatches]) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      char* const d_score = memory_ + 2 * gpu::FragmentRow(0) + kTapBytes / 4 * bias_offset[e];
#pragma unroll
      for (int p = 0; p < kPatches; ++p) {
        const T value = gpu::ElementOf<T>(gpu::Pack<T>(d_scores[p]), e);
        if (bias_offset[e] < plan_.recorded_offsets) {
          *reinterpret_cast<T*>(d_score + 32 * p + 16 * gpu::RowHalfOf(e)) = value;
        }
      }
    }
  }

  // Every plane overwrites the same elements, so they need clearing only under a mask.
  template <bool kMasked>
  __device__ __forceinline__ void AddPlane(const int (&z_taps)[kPatches]) const {
    const int plane_taps = plan_.windows.taps[1] * plan_.windows.taps[2];
    const uint32_t ones = ptx::cvt_rn_x2<T>(1, 1);
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < plane_taps; first += 16) {
      char* const row =
          memory_ + (first + gpu::LdmatrixA::row()) * kTapBytes + 16 * gpu::LdmatrixA::vector();
      float sums[kPatches][4] = {};
#pragma unroll
      for (int p = 0; p < kPatches; ++p) {
        OperandFragment d_scores;
        ptx::ldmatrix_x4<false>(d_scores.pair, row + 32 * p);
        ptx::mma_m16n8k16<T>(sums[p], d_scores.pair, ones, ones);
      }
      if constexpr (kMasked) __syncwarp();
      const int tap = first + gpu::VectorLane::row();
#pragma unroll
      for (int p = 0; p < kPatches; ++p) {
        if constexpr (kMasked) *reinterpret_cast<uint4*>(row + 32 * p) = {};
        if (gpu::VectorLane::vector() == 0 && tap < plane_taps &&
            z_taps[p] < plan_.windows.taps[0]) {
          Totals(memory_)[z_taps[p] * plane_taps + tap] +=
              gpu::VectorLane::half() == 0 ? sums[p][0] : sums[p][2];
        }
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void Store(float* partials) const {
    __syncthreads();
    const int taps = plan_.windows.tap_count();
    for (int i = threadIdx.x; i < taps; i += blockDim.x) {
      float sum = 0;
      for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += Totals(MemoryOf(warp))[i];
      partials[int64_t{blockIdx.x} * taps + i] = sum;
    }
  }

 private:
  static constexpr int kTapBytes = ScoreGradientPitch(kPatches);

  __device__ __forceinline__ char* MemoryOf(int warp) const {
    return gpu::DynamicShared() + plan_.bias_gradient_start + warp * plan_.bias_gradient_bytes;
  }

  __device__ __forceinline__ float* Totals(char* memory) const {
    return reinterpret_cast<float*>(memory + plan_.d_score_bytes);
  }

  const Sm80Plan& plan_;
  char* memory_;
};

// The dot product of the lane's row in two sets of fragments, before TransposeQuads.
template <typename T, int kHeadFragments>
__device__ __forceinline__ float RowDot(const OperandFragment (&a)[kHeadFragments],
                                        const OperandFragment (&b)[kHeadFragments]) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 8 * kHeadFragments; ++i) {
    sum += static_cast<float>(gpu::ElementOf<T>(a[i / 8], i % 8)) *
           static_cast<float>(gpu::ElementOf<T>(b[i / 8], i % 8));
  }
  return sum + __shfl_xor_sync(gpu::kFullMask, sum, 2);
}

template <typename T, int kHeadSize, bool kMasked>
__global__ void __maxnreg__(TuningFor(Pass::kBackwardDq, kHeadSize).registers)
    Sm80BackwardDqKernel(const __grid_constant__ BackwardCall call,
                         const __grid_constant__ Sm80Plan plan, BackwardWorkspace workspace) {
  using Mainloop = Sm80Mainloop<T, kHeadSize, Pass::kBackwardDq, kMasked>;
  constexpr int kPatches = Mainloop::kPatches;
  Mainloop mainloop(plan, call.spec, call.inputs, call.inputs.k, call.inputs.v);
  const float scale = mainloop.log2_scale();
  const BiasGradient<T, kPatches> bias_gradient(plan);
  const bool want_bias = call.gradients.bias != nullptr;
  if (want_bias) bias_gradient.Clear();

  for (; mainloop.HasTile(); mainloop.NextTile()) {
    typename Mainloop::RowFragments q;
    typename Mainloop::RowFragments d_out;
    typename Mainloop::RowFragments out;
    double log_sum_exp[kPatches];
#pragma unroll
    for (int p = 0; p < kPatches; ++p) {
      const auto row = mainloop.LaneRow(p);
      log_sum_exp[p] = row.exists ? __ldg(call.outputs.log_sum_exp + row.index) : 0;
    }
    mainloop.LoadRows(q, call.inputs.q);
    mainloop.LoadRows(d_out, call.gradients.out);
    mainloop.LoadRows(out, call.outputs.out);
    SoftmaxStats stats[kPatches][2];
#pragma unroll
    for (int p = 0; p < kPatches; ++p) {
      const auto row = mainloop.LaneRow(p);
      const SoftmaxStats mine = {static_cast<float>(log_sum_exp[p] * std::numbers::log2e),
                                 RowDot<T>(d_out[p], out[p])};
      if (row.exists && gpu::VectorLane::vector() == 0) {
        static_cast<SoftmaxStats*>(workspace.softmax_stats)[row.index] = mine;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        stats[p][half] = {__shfl_sync(gpu::kFullMask, mine.lse_log2, half, 4),
                          __shfl_sync(gpu::kFullMask, mine.delta, half, 4)};
      }
    }
    gpu::TransposeQuads(q);
    gpu::TransposeQuads(d_out);
    typename Mainloop::Accumulators dq = {};

    mainloop.Run(
        [&](const auto& n_tile, const auto& bias) {
          AccumFragment scores[kPatches];
          AccumFragment d_scores[kPatches] = {};
          n_tile.LoadBias(scores, bias);
          n_tile.GemmQK(scores, q, Operand::kKOrQ);
          n_tile.GemmQK(d_scores, d_out, Operand::kVOrDo);
#pragma unroll
          for (int p = 0; p < kPatches; ++p) {
#pragma unroll
            for (int e = 0; e < 8; ++e) {
              const SoftmaxStats& query = stats[p][gpu::RowHalfOf(e)];
              d_scores[p].at[e] =
                  query.Probability(scores[p].at[e], scale) * (d_scores[p].at[e] - query.delta);
            }
          }
          n_tile.GemmPV(dq, d_scores, Operand::kKOrQ);
          bias_gradient.Record(n_tile.bias_offset, d_scores);
        },
        [&](const auto& z_taps) {
          if (want_bias) bias_gradient.template AddPlane<kMasked>(z_taps);
        });

#pragma unroll
    for (int p = 0; p < kPatches; ++p) gpu::ScaleRows(dq[p], mainloop.scale(), mainloop.scale());
    mainloop.Store(dq, call.gradients.q);
  }
  if (want_bias) bias_gradient.Store(static_cast<float*>(workspace.bias_partials));
}

}  // namespace

void Sm80BackwardDq(const BackwardCall& call, const Sm80Plan& plan,
                    const BackwardWorkspace& workspace, cudaStream_t stream) {
  WithKernelTypes(call.spec, [&]<typename T, int kHeadSize>() {
    gpu::Launch(call.inputs.key_mask ? Sm80BackwardDqKernel<T, kHeadSize, true>
                                     : Sm80BackwardDqKernel<T, kHeadSize, false>,
                GridOf(plan), stream, call, plan, workspace);
  });
}

}  // namespace stillvox::kernels::attention
