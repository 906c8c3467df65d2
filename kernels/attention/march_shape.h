// What is fixed when a march is compiled: its patch, its warps and its shared memory. See
// march.cuh.
#ifndef STILLVOX_KERNELS_ATTENTION_MARCH_SHAPE_H_
#define STILLVOX_KERNELS_ATTENTION_MARCH_SHAPE_H_

#include <algorithm>

#include "kernels/attention/sweep_plan.h"
#include "kernels/attention/window.h"

namespace stillvox::kernels::attention {

enum class MarchKind { kCut, kCutAndMasked, kShifted };

template <typename Type, int kWindowSize, int kHeadSize, MarchKind kKind, Pass kWhichPass>
struct MarchShape {
  using T = Type;
  static constexpr int kWindow = kWindowSize;
  static constexpr int kSize = kHeadSize;
  static constexpr Pass kPass = kWhichPass;
  static constexpr Owner kOwner = OwnerIn(kPass);
  static constexpr bool kMasked = kKind == MarchKind::kCutAndMasked;
  static constexpr bool kShift = kKind == MarchKind::kShifted;
  static constexpr int kRadius = kWindow / 2;
  static constexpr int kTiles = kSize / 16;
  static constexpr int kTaps = kShift ? 2 * kWindow - 1 : kWindow;  // At most, along an axis.

  // A patch is 16 owners in one plane, and as wide as gives its halo lines of eight partners.
  static constexpr int kPatchWidth = 9 - kWindow;
  static constexpr int kPatchLines = 16 / kPatchWidth;
  static constexpr int kHaloLines = kPatchLines + kWindow - 1;
  static constexpr int kChunks = kHaloLines / 2;
  // A lane has an owner in each half of the patch. With cut windows, the first half sees none of
  // the halo's last lines, and the second none of its first.
  static constexpr int kHalfLines = kPatchLines / 2;
  static constexpr int kUnseenLines = kShift ? 0 : kHalfLines;
  static constexpr int kSeenLines = kHaloLines - kUnseenLines;
  // Near a face, a key is seen by more shifted windows than one halo holds.
  static constexpr bool kHasRounds = kShift && kOwner == Owner::kKey;
  static constexpr int kMaxHalos = kHasRounds ? 2 : 1;  // Along y, and along x.

  // Seven planes nearly fill two warpgroups. Five would leave three warps of eight idle.
  static constexpr bool kInGroups = kWindow == 7;
  // Otherwise a warp itself loads from a stage only when it takes owners, and wgmma reads the rest.
  static constexpr bool kLoadsAtEveryStep = !kInGroups || kPass != Pass::kForward;
  static constexpr int kWarps = kInGroups ? 8 : kWindow;
  // A third group asks for the copies, and gives up its registers. Warps on their own take turns at
  // that instead, because a sixth would load the four schedulers unevenly.
  static constexpr int kThreads = 32 * (kWarps + (kInGroups ? 4 : 0));
  // Blocks on a multiprocessor. One more would make the compiler spill registers.
  static constexpr int kResident = kInGroups ? 1 : (kPass == Pass::kForward ? 4 : 3) - kShift;

  // A stage is a halo from each of two arrays of partners, a patch from each array of owners, and
  // where keys own, a halo of QueryScalars. Each starts where the swizzle's pattern does.
  static constexpr int kOwnArrays = kPass == Pass::kForward ? 1 : kOwner == Owner::kKey ? 2 : 3;
  static constexpr int kRowBytes = 2 * kSize;
  static constexpr int kHaloBytes = kHaloLines * 8 * kRowBytes;
  static constexpr int kPatchBytes = 16 * kRowBytes;
  static constexpr int kScalarBytes = kOwner == Owner::kKey ? kHaloLines * 8 * 8 : 0;
  static constexpr int kOwnStart = 2 * kHaloBytes;
  static constexpr int kScalarStart = kOwnStart + kOwnArrays * kPatchBytes;
  static constexpr int kStageBytes = kScalarStart + CeilDiv(kScalarBytes, 1024) * 1024;
  // A box must start on 16 bytes, so an odd radius moves the lines of scalars along by one.
  static constexpr int kScalarShift = kRadius % 2;

  // A warp's scratch holds its results on their way out, or a plane's slopes.
  static constexpr int kProducts = kPass == Pass::kForward ? 1 : 2;  // Of dots, at each step.
  static constexpr int kResults = kOwner == Owner::kKey ? 2 : 1;
  static constexpr int kFirstBlended = kPass == Pass::kForward ? 1 : 0;  // Of the partners' arrays.
  static constexpr bool kSumsBias = kPass == Pass::kQueryGradients;
  static constexpr int kScratchBytes = (kSumsBias ? 2 : kResults) * kPatchBytes;
  static constexpr bool kSumsInPlace = kInGroups && !kShift;
  static constexpr int kTotalsBytes = !kSumsBias     ? 0
                                      : kSumsInPlace ? 2 * kWindow * kSeenLines * 256
                                                     : kWarps * kTaps * kTaps * 32;

  // A line of the bias is (owner's x, partner's x). march_logits.cuh describes the rest.
  static constexpr int kBiasLineBytes = kPatchWidth * 8 * 4;
  static constexpr int kBiasLines = kShift ? kTaps + 1 : kSeenLines + kHalfLines - 1;
  static constexpr int kBiasPlaneBytes = kBiasLines * kBiasLineBytes;
  static constexpr int kLineTableBytes = kShift ? kHaloLines * 32 * 4 : 0;

  // Under a mask, the planes that a column meets are the bits of one word.
  static constexpr int kMaskedPlanes = 32;
  static constexpr int kMaskBytes = kMasked ? kMaskedPlanes * 16 : 0;

  static constexpr int kScratchStart = 0;
  static constexpr int kBiasStart = kWarps * kScratchBytes;
  static constexpr int kLineTableStart = kBiasStart + kMaxHalos * kTaps * kBiasPlaneBytes;
  static constexpr int kTotalsStart = kLineTableStart + kMaxHalos * kLineTableBytes;
  static constexpr int kMaskStart = kTotalsStart + kTotalsBytes;
  static constexpr int kBarrierStart = kMaskStart + kMaskBytes;
  static constexpr int kMaxStages = 8;
  static constexpr int kStageStart = CeilDiv(kBarrierStart + 16 * kMaxStages, 1024) * 1024;
  // Hopper has 228 KB, less one for each block.
  static constexpr int kStages =
      std::min(((228 / kResident - 1) * 1024 - kStageStart) / kStageBytes, kMaxStages);
  static constexpr int kSharedBytes = kStageStart + kStages * kStageBytes;
  static_assert(kStages >= 3);
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_MARCH_SHAPE_H_
