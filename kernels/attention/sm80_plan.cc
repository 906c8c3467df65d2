#include "kernels/attention/sm80_plan.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace stillvox::kernels::attention {
namespace {

// The widest halo along axis `a` of any aligned run of this many rows.
int WidestHalo(const Windows& windows, Pass pass, int a, int rows) {
  int widest = 0;
  // The classes of an axis have at most two lengths.
  for (const int residue : {0, windows.dilation[a] - 1}) {
    const Axis axis = windows.AxisOf(a, residue);
    for (int begin = 0; begin < axis.length; begin += rows) {
      const Range run = {begin, std::min(begin + rows, axis.length)};
      const Range halo = RowTypeOf(pass) == RowType::kKey ? axis.Columns<RowType::kKey>(run)
                                                          : axis.Columns<RowType::kQuery>(run);
      widest = std::max(widest, halo.size());
    }
  }
  return widest;
}

Sm80Plan LayOut(const AttentionSpec& spec, Pass pass, bool bias_gradient, const Voxel& warps) {
  const Windows windows(spec);
  const int size = PaddedSize(spec.head_size);
  const Voxel per_warp = {TuningFor(pass, size).patches, kPatch, kPatch};
  Sm80Plan plan = {.windows = windows, .blocks = spec.batch * spec.heads};
  for (int a = 0; a < 3; ++a) {
    const int length = windows.AxisOf(a, 0).length;
    plan.warps[a] = std::min(warps[a], CeilDiv(length, per_warp[a]));
    plan.stack_extent[a] = plan.warps[a] * per_warp[a];
    plan.stacks[a] = CeilDiv(length, plan.stack_extent[a]);
    plan.blocks *= int64_t{plan.stacks[a]} * windows.dilation[a];
  }
  plan.max_n_tiles =
      CeilDiv(WidestHalo(windows, pass, 1, kPatch) * WidestHalo(windows, pass, 2, kPatch), kTileN);

  // The padding lets an N tile wrap from the end of one line of a patch's halo to the start of the
  // next, and still step through the banks as if its columns were neighbours.
  const int width = WidestHalo(windows, pass, 2, plan.warps[2] * kPatch);
  const int patch_width = std::min(kPatch - 1 + windows.window[2], width);
  plan.line_bytes = width * ColumnBytes(size) + ((patch_width - width) * ColumnBytes(size) & 127);
  plan.stage_bytes = WidestHalo(windows, pass, 1, plan.warps[1] * kPatch) * plan.line_bytes;

  const int plane_taps = windows.taps[1] * windows.taps[2];
  plan.masked_tap = CeilDiv(plane_taps, 32) * 32;
  plan.bias_plane_bytes = (plan.masked_tap + 32) * 4;

  const auto take = [&](int bytes) {
    return std::exchange(plan.shared_bytes, plan.shared_bytes + bytes);
  };
  take(2 * plan.stage_bytes);
  plan.bias_start = take((windows.taps[0] + 1) * plan.bias_plane_bytes);
  plan.n_tile_tables_start =
      take(plan.warps[1] * plan.warps[2] * plan.max_n_tiles * int{sizeof(NTileTable)});
  if (bias_gradient) {
    plan.recorded_offsets = 4 * plane_taps;
    plan.d_score_bytes = CeilDiv(plane_taps, 16) * 16 * ScoreGradientPitch(per_warp[0]);
    plan.bias_gradient_bytes = plan.d_score_bytes + CeilDiv(windows.tap_count(), 4) * 16;
    plan.bias_gradient_start = take(plan.threads() / 32 * plan.bias_gradient_bytes);
  }
  return plan;
}

// Deeper stacks amortise a block's prologue over more tiles, but may leave the last wave of blocks
// thin.
void StackTiles(Sm80Plan& plan, const Tuning& tuning, const DeviceLimits& device) {
  constexpr int kRegisters = 65536;
  constexpr int kReservedBytes = 1024;
  constexpr int kDeepest = 32;  // Sm80Mainloop has a bit for each tile.
  const int blocks_per_sm =
      std::min(kRegisters / (tuning.registers * plan.threads()),
               (device.shared_bytes + kReservedBytes) / (plan.shared_bytes + kReservedBytes));
  const int tiles = plan.stacks[0];
  const int64_t stacks_per_layer = plan.blocks / tiles;
  // The prologue takes about as long as one patch of a warp.
  const auto cost = [&](int depth) {
    const int64_t waves =
        CeilDiv<int64_t>(stacks_per_layer * CeilDiv(tiles, depth), blocks_per_sm * device.sms);
    return waves * (depth * tuning.patches + 1);
  };
  int best = 1;
  for (int depth = 2; depth <= std::min(tiles, kDeepest); ++depth) {
    if (cost(depth) < cost(best)) best = depth;
  }
  plan.stack_extent[0] *= best;
  plan.stacks[0] = CeilDiv(tiles, best);
  plan.blocks = stacks_per_layer * plan.stacks[0];
}

}  // namespace

std::optional<Sm80Plan> MakeSm80Plan(const AttentionSpec& spec, Pass pass, bool bias_gradient,
                                     const DeviceLimits& device) {
  if (SizeOf(spec.type) != 2) return std::nullopt;
  const Tuning tuning = TuningFor(pass, PaddedSize(spec.head_size));
  Voxel warps = tuning.warps;
  while (true) {
    Sm80Plan plan = LayOut(spec, pass, bias_gradient, warps);
    if (plan.blocks > std::numeric_limits<int>::max()) return std::nullopt;
    if (plan.shared_bytes <= device.shared_bytes) {
      StackTiles(plan, tuning, device);
      return plan;
    }
    // A narrower tile has a smaller stage, so depth is reduced last.
    int& largest = warps[2] > warps[1] ? warps[2] : warps[1] > 1 ? warps[1] : warps[0];
    if (largest == 1) return std::nullopt;
    largest /= 2;
  }
}

}  // namespace stillvox::kernels::attention
