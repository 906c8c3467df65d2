// Which calls the sm90 kernels cover, how their volume is cut into work tiles, and their launch.
#ifndef STILLVOX_KERNELS_ATTENTION_SM90_PLAN_CUH_
#define STILLVOX_KERNELS_ATTENTION_SM90_PLAN_CUH_

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <optional>

#include "kernels/attention/dependent_launch.cuh"
#include "kernels/attention/sm90_tensor_map.cuh"
#include "kernels/attention/sm90_traits.h"
#include "kernels/common/fragment.cuh"

namespace stillvox::kernels::attention {

// The plan decides which warp computes a patch, never how, so it changes no bit of an output or its
// gradients other than the bias's.
struct Sm90Plan {
  Windows windows;
  int heads;
  Voxel tiles;    // Work tiles along each axis.
  int depth;      // Planes in a work tile.
  int64_t count;  // Work tiles in all heads and items. The head varies fastest.
};

template <typename Traits>
struct TensorMaps {
  TensorMap columns[2];
  TensorMap rows[Traits::kRowOperands];
  TensorMap outputs[Traits::kOutputs];
  TensorMap stats;  // Only for the dK/dV pass.
};

// The length of a line of SoftmaxStats in the workspace.
STILLVOX_HOST_DEVICE constexpr int StatsPitch(int width) { return width / 2 * 2 + 2; }

template <typename Traits>
Sm90Plan MakeSm90Plan(const AttentionSpec& spec) {
  Sm90Plan plan = {.windows = Windows(spec), .heads = static_cast<int>(spec.heads)};
  const Voxel& extent = plan.windows.extent;
  plan.tiles = {1, CeilDiv(extent[1], Traits::kPatchLines),
                CeilDiv(extent[2], Traits::kPatchWidth)};
  const int64_t whole = spec.batch * spec.heads * plan.tiles[1] * plan.tiles[2];
  const int64_t block_slots =
      Traits::kBlocksPerSm * gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount);
  // Splitting z fills the SMs more evenly, but each work tile has its own prologue and halo.
  const auto cost = [&](int splits) {
    constexpr int kSetUpSteps = 4;
    const int halo = std::min(splits - 1, 2) * Traits::kRadius;
    return CeilDiv(whole * splits, block_slots) * (CeilDiv(extent[0], splits) + halo + kSetUpSteps);
  };
  const int fewest = Traits::kMasked && extent[0] > Traits::kMaskedPlanes
                         ? CeilDiv(extent[0], Traits::kMaskedPlanes - Traits::kWindow + 1)
                         : 1;
  int best = fewest;
  for (int splits = fewest + 1; splits <= std::min(extent[0], fewest + 256); ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  plan.depth = CeilDiv(extent[0], best);
  plan.tiles[0] = CeilDiv(extent[0], plan.depth);
  plan.count = whole * plan.tiles[0];
  return plan;
}

// Returns nothing if TMA cannot address one of the arrays.
template <typename Traits>
std::optional<TensorMaps<Traits>> MakeTensorMaps(
    const AttentionSpec& spec, const HeadArray<const void*> (&columns)[2],
    const HeadArray<const void*> (&rows)[Traits::kRowOperands],
    const HeadArray<void*> (&outputs)[Traits::kOutputs]) {
  TensorMaps<Traits> maps = {};
  bool ok = true;
  for (int i = 0; i < 2; ++i)
    ok &= MakeHeadTensorMap(spec, columns[i], Traits::kHaloLines, 8, maps.columns[i]);
  for (int i = 0; i < Traits::kRowOperands; ++i) {
    ok &= MakeHeadTensorMap(spec, rows[i], Traits::kPatchLines, Traits::kPatchWidth, maps.rows[i]);
  }
  for (int i = 0; i < Traits::kOutputs; ++i) {
    const auto& [data, batch_stride, head_stride, stride] = outputs[i];
    ok &= MakeHeadTensorMap(spec, {data, batch_stride, head_stride, stride}, Traits::kPatchLines,
                            Traits::kPatchWidth, maps.outputs[i]);
  }
  return ok ? std::optional(maps) : std::nullopt;
}

// Launches kernel(arrays, plan, arguments...) if that is possible.
template <typename Traits, typename Kernel, typename... Arguments>
bool LaunchSm90(Kernel* kernel, const AttentionSpec& spec,
                const std::optional<TensorMaps<Traits>>& maps, cudaStream_t stream,
                const Arguments&... arguments) {
  const Sm90Plan plan = MakeSm90Plan<Traits>(spec);
  if (!maps || plan.count > std::numeric_limits<int>::max()) return false;
  // A block that has an SM to itself is persistent, so that the first loads of one work tile
  // overlap the epilogue of another.
  const int64_t most =
      Traits::kUsesWgmma ? gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount) : plan.count;
  LaunchDependentIf(
      Traits::kRowType == RowType::kKey, kernel,
      {static_cast<unsigned>(std::min(plan.count, most)), Traits::kThreads, Traits::kSharedBytes},
      stream, *maps, plan, arguments...);
  return true;
}

// Returns use(an Sm90Traits), or false if none is compiled for the call.
template <Pass kPass, typename Use>
bool WithSm90Traits(const AttentionSpec& spec, bool masked, Use&& use) {
  if (SizeOf(spec.type) != 2 || spec.dilation != std::array<int64_t, 3>{1, 1, 1}) return false;
  const bool shift = spec.edge == AttentionEdge::kShift;
  bool used = false;
  const auto with_window = [&]<typename T, int kWindow, int kHeadSize>() {
    if (spec.window != std::array<int64_t, 3>{kWindow, kWindow, kWindow} ||
        spec.head_size != kHeadSize)
      return;
    if (!masked) {
      used = shift ? use(Sm90Traits<T, kWindow, kHeadSize, WindowMode::kShifted, kPass>{})
                   : use(Sm90Traits<T, kWindow, kHeadSize, WindowMode::kCut, kPass>{});
    } else if constexpr (kPass == Pass::kForward && kWindow == 5) {
      used = !shift && use(Sm90Traits<T, kWindow, kHeadSize, WindowMode::kCutAndMasked, kPass>{});
    }
  };
  gpu::With16BitType(spec.type, [&]<typename T>(T) {
    with_window.template operator()<T, 5, 32>();
    with_window.template operator()<T, 7, 64>();
  });
  return used;
}

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM90_PLAN_CUH_
