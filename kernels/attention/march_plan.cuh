// Which calls a march covers, and how it cuts their volume into columns. See march.cuh.
#ifndef STILLVOX_KERNELS_ATTENTION_MARCH_PLAN_CUH_
#define STILLVOX_KERNELS_ATTENTION_MARCH_PLAN_CUH_

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <optional>

#include "kernels/attention/box_copy.cuh"
#include "kernels/attention/march_shape.h"
#include "kernels/attention/overlap.cuh"
#include "kernels/common/warp_tile.cuh"

namespace stillvox::kernels::attention {

// The plan decides which warp computes a patch, never how, so it changes no bit of an output or its
// gradients other than the bias's.
struct MarchPlan {
  Windows windows;
  int heads;
  Voxel columns;  // Along each axis.
  int depth;      // Of a column.
  int64_t count;  // Of columns in all heads and items. The head is fastest among them.
};

template <typename S>
struct MarchArrays {
  BoxArray partners[2];
  BoxArray owners[S::kOwnArrays];
  BoxArray results[S::kResults];
  BoxArray scalars;  // Only where keys own.
};

// The length of a line of QueryScalars in the workspace.
STILLVOX_HOST_DEVICE constexpr int ScalarPitch(int width) { return width / 2 * 2 + 2; }

template <typename S>
MarchPlan PlanMarch(const AttentionSpec& spec) {
  MarchPlan plan = {.windows = Windows(spec), .heads = static_cast<int>(spec.heads)};
  const Voxel& extent = plan.windows.extent;
  plan.columns = {1, CeilDiv(extent[1], S::kPatchLines), CeilDiv(extent[2], S::kPatchWidth)};
  const int64_t whole = spec.batch * spec.heads * plan.columns[1] * plan.columns[2];
  const int64_t places = S::kResident * gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount);
  // Shorter columns fill the card more evenly, but each has its own set-up and its own halo.
  const auto cost = [&](int cuts) {
    constexpr int kSetUpSteps = 4;
    const int halo = std::min(cuts - 1, 2) * S::kRadius;
    return CeilDiv(whole * cuts, places) * (CeilDiv(extent[0], cuts) + halo + kSetUpSteps);
  };
  const int fewest = S::kMasked && extent[0] > S::kMaskedPlanes
                         ? CeilDiv(extent[0], S::kMaskedPlanes - S::kWindow + 1)
                         : 1;
  int best = fewest;
  for (int cuts = fewest + 1; cuts <= std::min(extent[0], fewest + 256); ++cuts) {
    if (cost(cuts) < cost(best)) best = cuts;
  }
  plan.depth = CeilDiv(extent[0], best);
  plan.columns[0] = CeilDiv(extent[0], plan.depth);
  plan.count = whole * plan.columns[0];
  return plan;
}

// Nothing if the copy engine cannot reach one of the arrays.
template <typename S>
std::optional<MarchArrays<S>> Describe(const AttentionSpec& spec,
                                       const HeadArray<const void*> (&partners)[2],
                                       const HeadArray<const void*> (&owners)[S::kOwnArrays],
                                       const HeadArray<void*> (&results)[S::kResults]) {
  MarchArrays<S> arrays = {};
  bool ok = true;
  for (int i = 0; i < 2; ++i)
    ok &= DescribeRows(spec, partners[i], S::kHaloLines, 8, arrays.partners[i]);
  for (int i = 0; i < S::kOwnArrays; ++i) {
    ok &= DescribeRows(spec, owners[i], S::kPatchLines, S::kPatchWidth, arrays.owners[i]);
  }
  for (int i = 0; i < S::kResults; ++i) {
    const auto& [data, batch_stride, head_stride, stride] = results[i];
    ok &= DescribeRows(spec, {data, batch_stride, head_stride, stride}, S::kPatchLines,
                       S::kPatchWidth, arrays.results[i]);
  }
  return ok ? std::optional(arrays) : std::nullopt;
}

// Launches kernel(arrays, plan, arguments...) if that is possible.
template <typename S, typename Kernel, typename... Arguments>
bool LaunchMarch(Kernel* kernel, const AttentionSpec& spec,
                 const std::optional<MarchArrays<S>>& arrays, cudaStream_t stream,
                 const Arguments&... arguments) {
  const MarchPlan plan = PlanMarch<S>(spec);
  if (!arrays || plan.count > std::numeric_limits<int>::max()) return false;
  // A block that has a multiprocessor to itself goes on to further columns, so that the first
  // copies of one overlap the end of another.
  const int64_t most =
      S::kInGroups ? gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount) : plan.count;
  LaunchEarlyIf(S::kOwner == Owner::kKey, kernel,
                {static_cast<unsigned>(std::min(plan.count, most)), S::kThreads, S::kSharedBytes},
                stream, *arrays, plan, arguments...);
  return true;
}

// Returns use(a MarchShape), or false if none is compiled for the call.
template <Pass kPass, typename Use>
bool WithMarchShape(const AttentionSpec& spec, bool masked, Use&& use) {
  if (SizeOf(spec.type) != 2 || spec.dilation != std::array<int64_t, 3>{1, 1, 1}) return false;
  const bool shift = spec.edge == AttentionEdge::kShift;
  bool used = false;
  const auto with_window = [&]<typename T, int kWindow, int kSize>() {
    if (spec.window != std::array<int64_t, 3>{kWindow, kWindow, kWindow} || spec.head_size != kSize)
      return;
    if (!masked) {
      used = shift ? use(MarchShape<T, kWindow, kSize, MarchKind::kShifted, kPass>{})
                   : use(MarchShape<T, kWindow, kSize, MarchKind::kCut, kPass>{});
    } else if constexpr (kPass == Pass::kForward && kWindow == 5) {
      used = !shift && use(MarchShape<T, kWindow, kSize, MarchKind::kCutAndMasked, kPass>{});
    }
  };
  gpu::WithPackedType(spec.type, [&]<typename T>(T) {
    with_window.template operator()<T, 5, 32>();
    with_window.template operator()<T, 7, 64>();
  });
  return used;
}

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_MARCH_PLAN_CUH_
