// The compile-time traits of an sm90 kernel: its tile shapes, its warps and its shared-memory
// layout. sm90_mainloop.cuh gives the overview.
#ifndef STILLVOX_KERNELS_ATTENTION_SM90_TRAITS_H_
#define STILLVOX_KERNELS_ATTENTION_SM90_TRAITS_H_

#include <algorithm>

#include "kernels/attention/sm80_plan.h"
#include "kernels/attention/window.h"

namespace stillvox::kernels::attention {

enum class WindowMode { kCut, kCutAndMasked, kShifted };

template <typename Type, int kWindowSize, int kChannels, WindowMode kKind, Pass kWhichPass>
struct Sm90Traits {
  using T = Type;
  static constexpr int kWindow = kWindowSize;
  static constexpr int kHeadSize = kChannels;
  static constexpr Pass kPass = kWhichPass;
  static constexpr RowType kRowType = RowTypeOf(kPass);
  static constexpr bool kMasked = kKind == WindowMode::kCutAndMasked;
  static constexpr bool kShift = kKind == WindowMode::kShifted;
  static constexpr int kRadius = kWindow / 2;
  static constexpr int kHeadFragments = kHeadSize / 16;
  static constexpr int kTaps = kShift ? 2 * kWindow - 1 : kWindow;  // At most, along an axis.

  // A patch is 16 rows in one plane. Its width makes each line of its halo 8 columns, so an N tile
  // of 16 columns is two lines.
  static constexpr int kPatchWidth = 9 - kWindow;
  static constexpr int kPatchLines = 16 / kPatchWidth;
  static constexpr int kHaloLines = kPatchLines + kWindow - 1;
  static constexpr int kNTiles = kHaloLines / 2;
  // A lane has a row in each half of the patch. With cut windows, the first half sees none of the
  // halo's last lines, and the second none of its first, so their softmax skips those.
  static constexpr int kHalfLines = kPatchLines / 2;
  static constexpr int kUnseenLines = kShift ? 0 : kHalfLines;
  static constexpr int kSeenLines = kHaloLines - kUnseenLines;
  // Near a face, a key is seen by more shifted windows than one halo holds.
  static constexpr bool kHasRounds = kShift && kRowType == RowType::kKey;
  static constexpr int kMaxHalos = kHasRounds ? 2 : 1;  // Along y, and along x.

  // Seven planes nearly fill two warpgroups. Five would leave three warps of eight idle.
  static constexpr bool kUsesWgmma = kWindow == 7;
  // Whether a warp reads each stage with ordinary loads. If not, only wgmma reads the halos.
  static constexpr bool kLoadsAtEveryStep = !kUsesWgmma || kPass != Pass::kForward;
  static constexpr int kWarps = kUsesWgmma ? 8 : kWindow;
  // With wgmma, a third warpgroup is the producer, and gives its registers to the consumers. With
  // mma.sync the consumers take turns at that, because a sixth warp would load the four schedulers
  // unevenly.
  static constexpr int kThreads = 32 * (kWarps + (kUsesWgmma ? 4 : 0));
  // One more would make the compiler spill registers.
  static constexpr int kBlocksPerSm = kUsesWgmma ? 1 : (kPass == Pass::kForward ? 4 : 3) - kShift;

  // A stage holds a halo of each of the two column operands, a patch of each row operand, and for
  // dK/dV a halo of SoftmaxStats. Each is aligned to the period of the swizzle.
  static constexpr int kRowOperands = kPass == Pass::kForward     ? 1
                                      : kRowType == RowType::kKey ? 2
                                                                  : 3;
  static constexpr int kRowBytes = 2 * kHeadSize;
  static constexpr int kHaloBytes = kHaloLines * 8 * kRowBytes;
  static constexpr int kPatchBytes = 16 * kRowBytes;
  static constexpr int kStatsBytes = kRowType == RowType::kKey ? kHaloLines * 8 * 8 : 0;
  static constexpr int kRowsStart = 2 * kHaloBytes;
  static constexpr int kStatsStart = kRowsStart + kRowOperands * kPatchBytes;
  static constexpr int kStageBytes = kStatsStart + CeilDiv(kStatsBytes, 1024) * 1024;
  // A TMA box must start on 16 bytes, so with an odd radius each line of stats is padded by one.
  static constexpr int kStatsShift = kRadius % 2;

  // A warp's scratch holds its outputs on their way to TMA, or a step's dS for the bias gradient.
  static constexpr int kScoreGemms = kPass == Pass::kForward ? 1 : 2;  // S, and dP.
  static constexpr int kOutputs = kRowType == RowType::kKey ? 2 : 1;
  static constexpr int kFirstPVOperand = kPass == Pass::kForward ? 1 : 0;  // V, or else K or Q.
  static constexpr bool kHasBiasGradient = kPass == Pass::kBackwardDq;
  static constexpr int kScratchBytes = (kHasBiasGradient ? 2 : kOutputs) * kPatchBytes;
  static constexpr bool kSumsInPlace = kUsesWgmma && !kShift;
  static constexpr int kTotalsBytes = !kHasBiasGradient ? 0
                                      : kSumsInPlace    ? 2 * kWindow * kSeenLines * 256
                                                        : kWarps * kTaps * kTaps * 32;

  // A line of the bias table is (row's x, column's x). sm90_logits.cuh describes the rest.
  static constexpr int kBiasLineBytes = kPatchWidth * 8 * 4;
  static constexpr int kBiasLines = kShift ? kTaps + 1 : kSeenLines + kHalfLines - 1;
  static constexpr int kBiasPlaneBytes = kBiasLines * kBiasLineBytes;
  static constexpr int kLineTableBytes = kShift ? kHaloLines * 32 * 4 : 0;

  // Under a mask, the planes that a work tile loads are the bits of one word.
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
  // An SM has 228 KB, of which CUDA reserves 1 KB for each block.
  static constexpr int kStages =
      std::min(((228 / kBlocksPerSm - 1) * 1024 - kStageStart) / kStageBytes, kMaxStages);
  static constexpr int kSharedBytes = kStageStart + kStages * kStageBytes;
  static_assert(kStages >= 3);
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM90_TRAITS_H_
