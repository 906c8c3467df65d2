// The mainloop of the sm90 forward, dQ and dK/dV kernels. window.h defines rows, columns and halos.
//
// Tiling. A patch is 16 rows in one plane: 4x4 voxels for a window of 5, and 8x2 for a window of 7,
// which makes each line of its halo 8 columns wide. A block's work tile is a stack of patches along
// z in one head. The mainloop steps through z and loads each plane's halo once. Each consumer warp
// holds the patch of one of the planes that see that halo, so there are about as many warps as the
// window is deep. When a warp's rows have seen their last plane, it stores them and moves on by
// kWarps planes.
//
// Pipeline. TMA fills a ring of 3 to 8 stages, each with a full and an empty mbarrier. A window of
// 5 uses mma.sync, and its five warps take turns as the producer. A window of 7 uses wgmma in a
// persistent, warp-specialised block: one producer warpgroup and two consumers in ping-pong.
//
// Shared memory. Each warp's epilogue scratch, the bias table, the bias gradient's totals, the
// mask's bits, the mbarriers, and then the stages. sm90_traits.h has the sizes.
//
// A pass supplies the element-wise work between the GEMMs, as a Softmax class that is constructed
// from a Consumer for each work tile:
//   BeginRows()           The warp has loaded a new patch.
//   PrepareRows(stage)    Follows that, off the critical path. The patch is still in `stage`.
//   Apply(scores, probs)  Turns a step's logits (and dP) into the A operands of its P V GEMMs.
//   TryFastPath(probs)    With mma.sync, may do Q K^T and Apply itself. Returns whether it did.
//   FinishRows()          Follows the patch's last Apply, and finishes its online softmax.
//   ScaleAccumulators()   Follows that, once the last P V GEMM is complete.
//   EndTile()             The work tile is done.
#ifndef STILLVOX_KERNELS_ATTENTION_SM90_MAINLOOP_CUH_
#define STILLVOX_KERNELS_ATTENTION_SM90_MAINLOOP_CUH_

#include "kernels/attention/sm90_consumer.cuh"
#include "kernels/attention/sm90_gemm.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/sync.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace stillvox::kernels::attention {

// For a window of 5: five independent warps, each with its own mma.sync GEMMs.
template <typename Traits, typename Softmax>
__device__ __forceinline__ void MmaSyncMainloop(Consumer<Traits>& warp, Softmax& softmax) {
  // A stage is refilled two steps after its use, when even the slowest warp has usually released
  // it.
  constexpr int kAhead = Traits::kStages - 2;
  const WorkTile<Traits>& tile = warp.tile;
  const Range column_steps = tile.StepsWithColumns();
  const int loads = gpu::Uniform(PipelineStage<Traits>::LoadCount(tile));
  int load = 0;
  int next_refill = warp.index + 2;
  const auto release = [&] {
    warp.stage.ConsumerRelease();
    if (load == next_refill) {
      next_refill += Traits::kWarps;
      if (load + kAhead < loads) {
        const PipelineStage<Traits> ahead = warp.stage.Next(kAhead);
        ahead.ProducerAcquire();
        if (ptx::elect_sync()) ahead.ProducerLoad(load + kAhead, tile, warp.live, warp.maps);
        __syncwarp();
      }
    }
    ++load;
    warp.stage = warp.stage.Next();
  };
  const auto skip_until = [&](int end) {
#pragma unroll 1
    for (int left = (end - warp.step) * tile.rounds; left > 0; --left) {
      warp.stage.ConsumerWait();
      release();
    }
    warp.step = max(warp.step, end);
  };

  warp.step = tile.Steps().begin;
#pragma unroll 1
  for (; warp.z < tile.planes.end; warp.z += Traits::kWarps) {
    if (!warp.live.HasRows(warp.z)) continue;
    const Range steps = tile.StepsOf(warp.z);
    skip_until(steps.begin);
    warp.stage.ConsumerWait();
    warp.LoadRows();
    softmax.BeginRows();
    softmax.PrepareRows(warp.stage);
    skip_until(column_steps.begin);
#pragma unroll 1
    for (const int end = gpu::Uniform(min(steps.end, column_steps.end)); warp.step < end;
         ++warp.step) {
#pragma unroll 1
      for (warp.round = 0; warp.round != tile.rounds; ++warp.round) {
        warp.stage.ConsumerWait();
        if (warp.live.HasColumns(warp.step)) {
          Probs<Traits> probs[Traits::kOutputs] = {};
          if (!softmax.TryFastPath(probs)) {
            Scores<Traits> scores[Traits::kScoreGemms] = {};
#pragma unroll
            for (int a = 0; a < Traits::kScoreGemms; ++a) warp.GemmQK(scores[a], a);
            warp.MakeLogits(scores[0]);
            softmax.Apply(scores, probs);
          }
          warp.GemmPV(probs);
        }
        release();
      }
    }
    softmax.FinishRows();
    softmax.ScaleAccumulators();
    warp.WriteAccumulatorsToSmem();
    warp.IssueTmaStore(warp.z);
  }
  skip_until(column_steps.end);
}

// For a window of 7: eight warps in two warpgroups. At each step one warp's plane is outside the
// window, and it feeds zeros to wgmma while it changes patches.
//
// A warpgroup issues one step's Q K^T together with the previous step's P V. Work that needs
// neither result is deferred to run beside them. The warpgroups alternate on the tensor cores, so
// that one's GEMMs overlap the other's softmax, as in FlashAttention-3.
template <typename Traits, typename Softmax>
__device__ __forceinline__ void WgmmaMainloop(Consumer<Traits>& warp, Softmax& softmax) {
  using T = typename Traits::T;
  const WorkTile<Traits>& tile = warp.tile;
  const Range all = tile.Steps();
  const Range column_steps = {gpu::Uniform(tile.StepsWithColumns().begin),
                              gpu::Uniform(tile.StepsWithColumns().end)};
  const auto steps_of = [&](int z) {
    return z < tile.planes.end ? tile.StepsOf(z) : Range{all.end + 2, all.end + 2};
  };
  const PingPong ping_pong = {warp.index / 4};
  Range steps = steps_of(warp.z);
  const auto loads_rows = [&] { return warp.round == 0 && warp.step + 1 == steps.begin; };

#pragma unroll 1
  for (warp.step = all.begin - 1; warp.step < column_steps.begin; ++warp.step) {
#pragma unroll 1
    for (warp.round = 0; warp.round != tile.rounds; ++warp.round) {
      warp.stage.ConsumerWait();
      if (loads_rows()) {
        warp.LoadRows();
        softmax.BeginRows();
        softmax.PrepareRows(warp.stage);
      }
      warp.stage.ConsumerRelease();
      warp.stage = warp.stage.Next();
    }
  }

  Probs<Traits> probs[Traits::kOutputs] = {};
  PipelineStage<Traits> previous = warp.stage;  // The first P V has P = 0, so any stage will do.
  int started = false;
  int store_pending = false;
  int prepare_pending = false;
  const auto issue_pv = [&] {
#pragma unroll
    for (int r = 0; r < Traits::kOutputs; ++r)
      IssueGemmPV<T>(warp.acc[r], probs[r], previous.columns(Traits::kFirstPVOperand + r));
    ptx::wgmma_commit_group();
  };
  const auto run_deferred = [&] {
    if (store_pending) warp.IssueTmaStore(warp.z - Traits::kWarps);
    if (prepare_pending) softmax.PrepareRows(previous);
    store_pending = prepare_pending = false;
  };
  if (ping_pong.group == 1) ping_pong.Pass();
#pragma unroll 1
  for (; warp.step < column_steps.end; ++warp.step) {
#pragma unroll 1
    for (warp.round = 0; warp.round != tile.rounds; ++warp.round) {
      const bool active = steps.contains(warp.step);
      const bool ends = warp.step == steps.end;
      Scores<Traits> scores[Traits::kScoreGemms];
      const auto issue_qk = [&](int a) {
        IssueGemmQK<T>(scores[a], warp.row_fragments[a], warp.stage.columns(a));
      };
      warp.stage.ConsumerWait();
      ping_pong.Wait();
      WarpgroupArrive(warp.row_fragments, probs, warp.acc);
      if constexpr (Traits::kRowType == RowType::kKey) {
        // dP needs the registers that hold the previous step's P and dS.
        issue_pv();
        issue_qk(0);
        ptx::wgmma_commit_group();
        run_deferred();
        WarpgroupWait<1>(warp.acc, probs);
        WarpgroupArrive();
        issue_qk(1);
        ptx::wgmma_commit_group();
      } else {
        issue_qk(0);
        ptx::wgmma_commit_group();
        if constexpr (Traits::kScoreGemms == 2) issue_qk(1);
        issue_pv();
        run_deferred();
        if (ends) softmax.FinishRows();
      }
      WarpgroupWait<1>(scores[0]);
      // The other warpgroup gets its turn while about one GEMM is left to run.
      if (Traits::kPass != Pass::kBackwardDq) ping_pong.Pass();
      if (active) warp.MakeLogits(scores[0]);
      if (Traits::kPass == Pass::kBackwardDq) ping_pong.Pass();
      WarpgroupWait<0>(scores, warp.acc);
      if (std::exchange(started, true)) previous.ConsumerRelease();
      if (active) {
        Clear(probs);
        softmax.Apply(scores, probs);
      } else {
        if (ends) {
          softmax.ScaleAccumulators();
          warp.WriteAccumulatorsToSmem();
          warp.z += Traits::kWarps;
          steps = steps_of(warp.z);
          store_pending = true;
        }
        if (loads_rows()) {
          warp.LoadRows();
          softmax.BeginRows();
          prepare_pending = true;
        }
        Clear(probs);
      }
      previous = std::exchange(warp.stage, warp.stage.Next());
    }
  }
  if (ping_pong.group == 0) ping_pong.Wait();

  WarpgroupArrive(probs, warp.acc);
  issue_pv();
  WarpgroupWait<0>(warp.acc);
  previous.ConsumerRelease();
  if (store_pending) warp.IssueTmaStore(warp.z - Traits::kWarps);
  if (warp.z < tile.planes.end) {
    softmax.FinishRows();
    softmax.ScaleAccumulators();
    warp.WriteAccumulatorsToSmem();
    warp.IssueTmaStore(warp.z);
  }
}

// The body of each sm90 kernel. `arguments` go to the constructor of Softmax, after the Consumer.
template <typename Traits, typename Softmax, typename... Arguments>
__device__ __forceinline__ void Sm90Mainloop(const TensorMaps<Traits>& maps, const Sm90Plan& plan,
                                             const AttentionInputs& inputs,
                                             const Arguments&... arguments) {
  const int index = gpu::WarpIndex();
  PipelineStage<Traits> stage;
  const auto compute = [&](const WorkTile<Traits>& tile, const LiveVoxels<Traits>& live) {
    Consumer<Traits> warp(tile, live, maps, inputs.bias, stage, index);
    Softmax softmax(warp, arguments...);
    SyncConsumers<Traits>();
    if constexpr (Traits::kUsesWgmma) {
      WgmmaMainloop(warp, softmax);
    } else {
      MmaSyncMainloop(warp, softmax);
    }
    softmax.EndTile();
  };
  // With dependent launch, the dK/dV prologue overlaps the tail of dQ, and the bias reduction
  // overlaps dK/dV. Only the producer reads what dQ writes, so only it has to wait.
  const auto order_with_other_kernels = [] {
    if constexpr (Traits::kRowType == RowType::kKey) ptx::griddepcontrol_wait();
    if constexpr (Traits::kPass != Pass::kForward) ptx::griddepcontrol_launch_dependents();
  };
  if constexpr (Traits::kUsesWgmma) {
    if (index == Traits::kWarps && ptx::elect_sync()) stage.InitBarriers();
    __syncthreads();
    const unsigned count = plan.count;
    if (index >= Traits::kWarps) {
      ptx::setmaxnreg_dec<24>();
      if (index > Traits::kWarps || !ptx::elect_sync()) return;
      order_with_other_kernels();
#pragma unroll 1
      for (unsigned number = blockIdx.x; number < count; number += gridDim.x) {
        WorkTile<Traits> tile(plan, number, [](int value) { return value; });
#pragma unroll 1
        for (int n = 0; n < PipelineStage<Traits>::LoadCount(tile); ++n, stage = stage.Next()) {
          stage.ProducerAcquire();
          stage.ProducerLoad(n, tile, {inputs, tile}, maps);
        }
      }
      return;
    }
    ptx::setmaxnreg_inc<240>();
#pragma unroll 1
    for (unsigned number = blockIdx.x; number < count; number += gridDim.x) {
      WorkTile<Traits> tile(plan, number, [](int value) { return gpu::Uniform(value); });
      compute(tile, {inputs, tile});
      SyncConsumers<Traits>();
    }
  } else {
    WorkTile<Traits> tile(plan, blockIdx.x, [](int value) { return gpu::Uniform(value); });
    const LiveVoxels<Traits> live(inputs, tile);
    if (Traits::kMasked && tile.planes.size() == 0) return;
    if (index == 0 && ptx::elect_sync()) {
      stage.InitBarriers();
      order_with_other_kernels();
#pragma unroll 1
      for (int n = 0; n < min(Traits::kStages, PipelineStage<Traits>::LoadCount(tile)); ++n)
        stage.Next(n).ProducerLoad(n, tile, live, maps);
    }
    __syncwarp();
    compute(tile, live);
  }
  ptx::cp_async_bulk_wait_group_read();
}

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM90_MAINLOOP_CUH_
