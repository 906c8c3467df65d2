#include "kernels/attention/sweep_plan.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace stillvox::kernels::attention {
namespace {

// The most partners along axis `a` that any aligned run of `owners` has.
int WidestHalo(const Windows& windows, Pass pass, int a, int owners) {
  int widest = 0;
  // The classes of an axis have at most two lengths.
  for (const int residue : {0, windows.dilation[a] - 1}) {
    const Axis axis = windows.AxisOf(a, residue);
    for (int begin = 0; begin < axis.length; begin += owners) {
      const Range run = {begin, std::min(begin + owners, axis.length)};
      const Range halo = OwnerIn(pass) == Owner::kKey ? axis.Partners<Owner::kKey>(run)
                                                      : axis.Partners<Owner::kQuery>(run);
      widest = std::max(widest, halo.size());
    }
  }
  return widest;
}

SweepPlan LayOut(const AttentionSpec& spec, Pass pass, bool bias_gradient, const Voxel& warps) {
  const Windows windows(spec);
  const int size = PaddedSize(spec.head_size);
  const Voxel per_warp = {TuningFor(pass, size).patches, kPatch, kPatch};
  SweepPlan plan = {.windows = windows, .blocks = spec.batch * spec.heads};
  for (int a = 0; a < 3; ++a) {
    const int length = windows.AxisOf(a, 0).length;
    plan.warps[a] = std::min(warps[a], CeilDiv(length, per_warp[a]));
    plan.stack_extent[a] = plan.warps[a] * per_warp[a];
    plan.stacks[a] = CeilDiv(length, plan.stack_extent[a]);
    plan.blocks *= int64_t{plan.stacks[a]} * windows.dilation[a];
  }
  plan.max_chunks =
      CeilDiv(WidestHalo(windows, pass, 1, kPatch) * WidestHalo(windows, pass, 2, kPatch), kChunk);

  // The padding lets a chunk wrap from the end of a patch's halo line to the start of the next one
  // and still step through the banks as if the partners were neighbours.
  const int width = WidestHalo(windows, pass, 2, plan.warps[2] * kPatch);
  const int patch_width = std::min(kPatch - 1 + windows.window[2], width);
  plan.line_bytes = width * PartnerBytes(size) + ((patch_width - width) * PartnerBytes(size) & 127);
  plan.stage_bytes = WidestHalo(windows, pass, 1, plan.warps[1] * kPatch) * plan.line_bytes;

  const int plane_taps = windows.taps[1] * windows.taps[2];
  plan.blocked_tap = CeilDiv(plane_taps, 32) * 32;
  plan.bias_plane_bytes = (plan.blocked_tap + 32) * 4;

  const auto take = [&](int bytes) {
    return std::exchange(plan.shared_bytes, plan.shared_bytes + bytes);
  };
  take(2 * plan.stage_bytes);
  plan.bias_start = take((windows.taps[0] + 1) * plan.bias_plane_bytes);
  plan.chunk_tables_start =
      take(plan.warps[1] * plan.warps[2] * plan.max_chunks * int{sizeof(ChunkTable)});
  if (bias_gradient) {
    plan.recorded_offsets = 4 * plane_taps;
    plan.slope_bytes = CeilDiv(plane_taps, 16) * 16 * SlopeLineBytes(per_warp[0]);
    plan.bias_gradient_bytes = plan.slope_bytes + CeilDiv(windows.tap_count(), 4) * 16;
    plan.bias_gradient_start = take(plan.threads() / 32 * plan.bias_gradient_bytes);
  }
  return plan;
}

// Deeper stacks share a block's set-up among more bricks, but may leave the last wave of blocks
// thin.
void StackBricks(SweepPlan& plan, const Tuning& tuning, const Card& card) {
  constexpr int kRegisters = 65536;
  constexpr int kReservedBytes = 1024;
  constexpr int kDeepest = 32;  // A sweep has a bit for each brick.
  const int resident =
      std::min(kRegisters / (tuning.registers * plan.threads()),
               (card.shared_bytes + kReservedBytes) / (plan.shared_bytes + kReservedBytes));
  const int bricks = plan.stacks[0];
  const int64_t columns = plan.blocks / bricks;
  // Set-up takes about as long as one patch of a warp.
  const auto cost = [&](int depth) {
    const int64_t waves =
        CeilDiv<int64_t>(columns * CeilDiv(bricks, depth), resident * card.multiprocessors);
    return waves * (depth * tuning.patches + 1);
  };
  int best = 1;
  for (int depth = 2; depth <= std::min(bricks, kDeepest); ++depth) {
    if (cost(depth) < cost(best)) best = depth;
  }
  plan.stack_extent[0] *= best;
  plan.stacks[0] = CeilDiv(bricks, best);
  plan.blocks = columns * plan.stacks[0];
}

}  // namespace

std::optional<SweepPlan> PlanSweep(const AttentionSpec& spec, Pass pass, bool bias_gradient,
                                   const Card& card) {
  if (SizeOf(spec.type) != 2) return std::nullopt;
  const Tuning tuning = TuningFor(pass, PaddedSize(spec.head_size));
  Voxel warps = tuning.warps;
  while (true) {
    SweepPlan plan = LayOut(spec, pass, bias_gradient, warps);
    if (plan.blocks > std::numeric_limits<int>::max()) return std::nullopt;
    if (plan.shared_bytes <= card.shared_bytes) {
      StackBricks(plan, tuning, card);
      return plan;
    }
    // A narrower brick has a smaller stage, so depth goes last.
    int& largest = warps[2] > warps[1] ? warps[2] : warps[1] > 1 ? warps[1] : warps[0];
    if (largest == 1) return std::nullopt;
    largest /= 2;
  }
}

}  // namespace stillvox::kernels::attention
