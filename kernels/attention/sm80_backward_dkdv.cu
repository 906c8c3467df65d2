// The dK/dV pass on sm80: dV += P^T dO and dK += dS^T Q. The rows are keys, so no two blocks add to
// the same gradient and no atomics are needed. A warp keeps K, V, dK and dV in registers, and Q, dO
// and SoftmaxStats pass through two cp.async stages. sm80_mainloop.cuh describes the tiling, the
// pipeline and shared memory.
#include "kernels/attention/launchers.cuh"
#include "kernels/attention/sm80_mainloop.cuh"
#include "kernels/common/warp.cuh"

namespace stillvox::kernels::attention {
namespace {

template <typename T, int kHeadSize>
__global__ void __maxnreg__(TuningFor(Pass::kBackwardDkDv, kHeadSize).registers)
    Sm80BackwardDkDvKernel(const __grid_constant__ BackwardCall call,
                           const __grid_constant__ Sm80Plan plan, const SoftmaxStats* all_stats) {
  using Mainloop = Sm80Mainloop<T, kHeadSize, Pass::kBackwardDkDv, false>;
  constexpr int kPatches = Mainloop::kPatches;
  Mainloop mainloop(plan, call.spec, call.inputs, call.inputs.q, call.gradients.out, all_stats);
  const float scale = mainloop.log2_scale();

  for (; mainloop.HasTile(); mainloop.NextTile()) {
    typename Mainloop::RowFragments k;
    typename Mainloop::RowFragments v;
    mainloop.LoadRows(k, call.inputs.k);
    mainloop.LoadRows(v, call.inputs.v);
    gpu::TransposeQuads(k);
    gpu::TransposeQuads(v);
    typename Mainloop::Accumulators dk = {};
    typename Mainloop::Accumulators dv = {};

    mainloop.Run(
        [&](const auto& n_tile, const auto& bias) {
          AccumFragment probs[kPatches];
          AccumFragment d_scores[kPatches] = {};
          n_tile.LoadBias(probs, bias);
          n_tile.GemmQK(probs, k, Operand::kKOrQ);
          n_tile.GemmQK(d_scores, v, Operand::kVOrDo);
#pragma unroll
          for (int e = 0; e < 8; ++e) {
            const auto query = n_tile.template StatsOf<SoftmaxStats>(gpu::ColumnSlotOf(e));
#pragma unroll
            for (int p = 0; p < kPatches; ++p) {
              probs[p].at[e] = query.Probability(probs[p].at[e], scale);
              d_scores[p].at[e] = probs[p].at[e] * (d_scores[p].at[e] - query.delta);
            }
          }
          n_tile.GemmPV(dv, probs, Operand::kVOrDo);
          n_tile.GemmPV(dk, d_scores, Operand::kKOrQ);
        },
        [](const auto&) {});

#pragma unroll
    for (int p = 0; p < kPatches; ++p) {
      gpu::ScaleRows(dk[p], mainloop.scale(), mainloop.scale());
      if (call.inputs.key_mask == nullptr) continue;
      // Whatever a dead key has summed, even NaN, has stayed in its own row.
      const auto key = mainloop.LaneRow(p);
      const bool live = key.exists && mainloop.KeyMask()[plan.windows.IndexOf(key.voxel)] != 0;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        if (__shfl_sync(gpu::kFullMask, live, gpu::RowHalfOf(e), 4)) continue;
#pragma unroll
        for (int i = 0; i < Mainloop::kHeadFragments; ++i) dk[p][i].at[e] = dv[p][i].at[e] = 0;
      }
    }
    mainloop.Store(dk, call.gradients.k);
    mainloop.Store(dv, call.gradients.v);
  }
}

}  // namespace

void Sm80BackwardDkDv(const BackwardCall& call, const Sm80Plan& plan,
                      const BackwardWorkspace& workspace, cudaStream_t stream) {
  WithKernelTypes(call.spec, [&]<typename T, int kHeadSize>() {
    gpu::Launch(Sm80BackwardDkDvKernel<T, kHeadSize>, GridOf(plan), stream, call, plan,
                static_cast<const SoftmaxStats*>(workspace.softmax_stats));
  });
}

}  // namespace stillvox::kernels::attention
