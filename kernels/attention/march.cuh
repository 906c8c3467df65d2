// The loop that the three passes share on Hopper, for the usual windows and head sizes.
//
// A block marches along a column of one head, one patch wide. The copy engine brings each plane of
// partners once, and each warp holds the patch in one of the planes that see it. When a warp's
// owners have met their last partners, it stores them and takes the next that no warp holds.
//
// A pass is a class that is made for each column from a MarchWarp, and has these members.
//   Begin()          The warp has taken new owners.
//   Settle(stage)    Follows that, when there is time. They came with `stage`.
//   Weigh(dots, weights)  Turns a step's logits and other dots into the factors of its blends.
//   WeighQuickly(weights)  May do a step from its own dots, for a warp on its own. False if not.
//   Conclude()       The owners have been weighed for the last time.
//   ScaleSums()      Follows that, once the last blend is in the sums.
//   End()            The column is done.
#ifndef STILLVOX_KERNELS_ATTENTION_MARCH_CUH_
#define STILLVOX_KERNELS_ATTENTION_MARCH_CUH_

#include "kernels/attention/march_warp.cuh"
#include "kernels/attention/warpgroup.cuh"

namespace stillvox::kernels::attention {

// With a window of 5, five warps multiply on their own.
template <typename S, typename Work>
__device__ __forceinline__ void MarchAlone(MarchWarp<S>& warp, Work& work) {
  // A stage is refilled once it is two behind, when even the slowest warp has usually left it.
  constexpr int kAhead = S::kStages - 2;
  const Column<S>& column = warp.column;
  const Range met = column.StepsWithPartners();
  const int loads = gpu::Uniform(Stage<S>::CountFor(column));
  int load = 0;
  int duty = warp.index + 2;
  const auto leave = [&] {
    warp.stage.Leave();
    if (load == duty) {
      duty += S::kWarps;
      if (load + kAhead < loads) {
        const Stage<S> ahead = warp.stage.Next(kAhead);
        ahead.WaitUntilFree();
        if (IsElected()) ahead.Fill(load + kAhead, column, warp.live, warp.arrays);
        __syncwarp();
      }
    }
    ++load;
    warp.stage = warp.stage.Next();
  };
  const auto pass_until = [&](int end) {
#pragma unroll 1
    for (int left = (end - warp.step) * column.rounds; left > 0; --left) {
      warp.stage.Enter();
      leave();
    }
    warp.step = max(warp.step, end);
  };

  warp.step = column.Steps().begin;
#pragma unroll 1
  for (; warp.z < column.planes.end; warp.z += S::kWarps) {
    if (!warp.live.HasOwners(warp.z)) continue;
    const Range steps = column.StepsOf(warp.z);
    pass_until(steps.begin);
    warp.stage.Enter();
    warp.Take();
    work.Begin();
    work.Settle(warp.stage);
    pass_until(met.begin);
#pragma unroll 1
    for (const int end = gpu::Uniform(min(steps.end, met.end)); warp.step < end; ++warp.step) {
#pragma unroll 1
      for (warp.round = 0; warp.round != column.rounds; ++warp.round) {
        warp.stage.Enter();
        if (warp.live.HasPartners(warp.step)) {
          Weights<S> weights[S::kResults] = {};
          if (!work.WeighQuickly(weights)) {
            Dots<S> dots[S::kProducts] = {};
#pragma unroll
            for (int a = 0; a < S::kProducts; ++a) warp.AddDots(dots[a], a);
            warp.MakeLogits(dots[0]);
            work.Weigh(dots, weights);
          }
          warp.Blend(weights);
        }
        leave();
      }
    }
    work.Conclude();
    work.ScaleSums();
    warp.PutResults();
    warp.SendResults(warp.z);
  }
  pass_until(met.end);
}

// With a window of 7, eight warps multiply in two warpgroups. The one whose plane is out of the
// window adds zeros while it changes owners.
//
// A group starts one step's dots together with the blend of the step before. Whatever does not
// need their results is done while they run, and the groups take turns on the tensor cores, so that
// one's products overlap the other's exponentials.
template <typename S, typename Work>
__device__ __forceinline__ void MarchInGroups(MarchWarp<S>& warp, Work& work) {
  using T = typename S::T;
  const Column<S>& column = warp.column;
  const Range all = column.Steps();
  const Range met = {gpu::Uniform(column.StepsWithPartners().begin),
                     gpu::Uniform(column.StepsWithPartners().end)};
  const auto steps_of = [&](int z) {
    return z < column.planes.end ? column.StepsOf(z) : Range{all.end + 2, all.end + 2};
  };
  const Turns turns = {warp.index / 4};
  Range steps = steps_of(warp.z);
  const auto takes = [&] { return warp.round == 0 && warp.step + 1 == steps.begin; };

#pragma unroll 1
  for (warp.step = all.begin - 1; warp.step < met.begin; ++warp.step) {
#pragma unroll 1
    for (warp.round = 0; warp.round != column.rounds; ++warp.round) {
      warp.stage.Enter();
      if (takes()) {
        warp.Take();
        work.Begin();
        work.Settle(warp.stage);
      }
      warp.stage.Leave();
      warp.stage = warp.stage.Next();
    }
  }

  Weights<S> weights[S::kResults] = {};
  Stage<S> before = warp.stage;  // The first blend is of zeros, with any partners.
  int started = false;
  int has_put = false;
  int has_taken = false;
  const auto start_blend = [&] {
#pragma unroll
    for (int r = 0; r < S::kResults; ++r)
      StartBlend<T>(warp.sums[r], weights[r], before.partners(S::kFirstBlended + r));
    EndProducts();
  };
  const auto catch_up = [&] {
    if (has_put) warp.SendResults(warp.z - S::kWarps);
    if (has_taken) work.Settle(before);
    has_put = has_taken = false;
  };
  if (turns.group == 1) turns.Pass();
#pragma unroll 1
  for (; warp.step < met.end; ++warp.step) {
#pragma unroll 1
    for (warp.round = 0; warp.round != column.rounds; ++warp.round) {
      const bool active = steps.contains(warp.step);
      const bool ends = warp.step == steps.end;
      Dots<S> dots[S::kProducts];
      const auto start_dots = [&](int a) {
        StartDots<T>(dots[a], warp.own[a], warp.stage.partners(a));
      };
      warp.stage.Enter();
      turns.Wait();
      BeginProducts(warp.own, weights, warp.sums);
      if constexpr (S::kOwner == Owner::kKey) {
        // The second dots need the registers of the weights.
        start_blend();
        start_dots(0);
        EndProducts();
        catch_up();
        WaitForProducts<1>(warp.sums, weights);
        BeginProducts();
        start_dots(1);
        EndProducts();
      } else {
        start_dots(0);
        EndProducts();
        if constexpr (S::kProducts == 2) start_dots(1);
        start_blend();
        catch_up();
        if (ends) work.Conclude();
      }
      WaitForProducts<1>(dots[0]);
      // The turn passes while about one product is left to run.
      if (S::kPass != Pass::kQueryGradients) turns.Pass();
      if (active) warp.MakeLogits(dots[0]);
      if (S::kPass == Pass::kQueryGradients) turns.Pass();
      WaitForProducts<0>(dots, warp.sums);
      if (std::exchange(started, true)) before.Leave();
      if (active) {
        Clear(weights);
        work.Weigh(dots, weights);
      } else {
        if (ends) {
          work.ScaleSums();
          warp.PutResults();
          warp.z += S::kWarps;
          steps = steps_of(warp.z);
          has_put = true;
        }
        if (takes()) {
          warp.Take();
          work.Begin();
          has_taken = true;
        }
        Clear(weights);
      }
      before = std::exchange(warp.stage, warp.stage.Next());
    }
  }
  if (turns.group == 0) turns.Wait();

  BeginProducts(weights, warp.sums);
  start_blend();
  WaitForProducts<0>(warp.sums);
  before.Leave();
  if (has_put) warp.SendResults(warp.z - S::kWarps);
  if (warp.z < column.planes.end) {
    work.Conclude();
    work.ScaleSums();
    warp.PutResults();
    warp.SendResults(warp.z);
  }
}

// The body of a pass's kernel. `arguments` go to the pass, after the warp.
template <typename S, typename Work, typename... Arguments>
__device__ __forceinline__ void March(const MarchArrays<S>& arrays, const MarchPlan& plan,
                                      const AttentionInputs& inputs,
                                      const Arguments&... arguments) {
  const int index = gpu::Warp();
  Stage<S> stage;
  const auto compute = [&](const Column<S>& column, const LiveVoxels<S>& live) {
    MarchWarp<S> warp(column, live, arrays, inputs.bias, stage, index);
    Work work(warp, arguments...);
    SyncMarch<S>();
    if constexpr (S::kInGroups) {
      MarchInGroups(warp, work);
    } else {
      MarchAlone(warp, work);
    }
    work.End();
  };
  // The pass over keys sets itself up while that over queries ends, and the bias gradient is summed
  // beside it. All that it needs of the other comes by the copy engine, after this.
  const auto join_kernels = [] {
    if constexpr (S::kOwner == Owner::kKey) WaitForPreviousKernel();
    if constexpr (S::kPass != Pass::kForward) LetNextKernelStart();
  };
  if constexpr (S::kInGroups) {
    if (index == S::kWarps && IsElected()) stage.InitRing();
    __syncthreads();
    const unsigned count = plan.count;
    if (index >= S::kWarps) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
      if (index > S::kWarps || !IsElected()) return;
      join_kernels();
#pragma unroll 1
      for (unsigned number = blockIdx.x; number < count; number += gridDim.x) {
        Column<S> column(plan, number, [](int value) { return value; });
#pragma unroll 1
        for (int n = 0; n < Stage<S>::CountFor(column); ++n, stage = stage.Next()) {
          stage.WaitUntilFree();
          stage.Fill(n, column, {inputs, column}, arrays);
        }
      }
      return;
    }
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
#pragma unroll 1
    for (unsigned number = blockIdx.x; number < count; number += gridDim.x) {
      Column<S> column(plan, number, [](int value) { return gpu::Uniform(value); });
      compute(column, {inputs, column});
      SyncMarch<S>();
    }
  } else {
    Column<S> column(plan, blockIdx.x, [](int value) { return gpu::Uniform(value); });
    const LiveVoxels<S> live(inputs, column);
    if (S::kMasked && column.planes.size() == 0) return;
    if (index == 0 && IsElected()) {
      stage.InitRing();
      join_kernels();
#pragma unroll 1
      for (int n = 0; n < min(S::kStages, Stage<S>::CountFor(column)); ++n)
        stage.Next(n).Fill(n, column, live, arrays);
    }
    __syncwarp();
    compute(column, live);
  }
  WaitForStores();
}

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_MARCH_CUH_
