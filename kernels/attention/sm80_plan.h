// How the sm80 kernels cut a volume into tiles and lay out shared memory. sm80_mainloop.cuh gives
// the overview.
#ifndef STILLVOX_KERNELS_ATTENTION_SM80_PLAN_H_
#define STILLVOX_KERNELS_ATTENTION_SM80_PLAN_H_

#include <cstdint>
#include <optional>

#include "kernels/attention/attention.h"
#include "kernels/attention/window.h"

namespace stillvox::kernels::attention {

enum class Pass { kForward, kBackwardDq, kBackwardDkDv };

constexpr RowType RowTypeOf(Pass pass) {
  return pass == Pass::kBackwardDkDv ? RowType::kKey : RowType::kQuery;
}

constexpr int kPatch = 4;   // A patch is 4x4 voxels in one plane: the 16 rows of a fragment.
constexpr int kTileN = 16;  // An N tile is 16 voxels in one plane: the columns of a fragment.

// Heads of 8 are padded to the K of one MMA.
constexpr int PaddedSize(int64_t head_size) { return head_size < 16 ? 16 : head_size; }

// A column in shared memory is its two operands, then 16 bytes for its stats or mask. That makes an
// odd number of 16-byte vectors, which keeps ldmatrix free of bank conflicts.
constexpr int ColumnBytes(int size) { return 4 * size + 16; }

// The bytes of one tap's dS: 16 queries of each patch, padded in the same way.
constexpr int ScoreGradientPitch(int patches) { return 32 * patches + 16; }

// What the lanes of a warp need to know of an N tile. It is the same in every plane.
struct alignas(16) NTileTable {
  // For each element of a lane's fragment, in bytes within a plane of the bias table.
  uint16_t bias_offsets[32][8];
  // In 16-byte vectors within a stage: each lane's address for LdmatrixB and for LdmatrixA, and for
  // each lane of a quad, where its four columns are.
  uint16_t ldmatrix_rows[32][2];
  uint16_t columns[4][4];
};

struct Tuning {
  int patches;    // A warp's, in consecutive planes. They share each ldmatrix of an N tile.
  int registers;  // A thread's.
  Voxel warps;    // A block's, if the volume and shared memory have room.
};

// Measured on an H200.
constexpr Tuning TuningFor(Pass pass, int size) {
  constexpr Tuning kTable[3][3] = {
      // Heads up to 32, of 64, of 128.
      {{2, 128, {1, 2, 2}}, {1, 128, {4, 2, 2}}, {1, 255, {2, 2, 2}}},
      {{2, 168, {1, 2, 2}}, {1, 128, {4, 2, 2}}, {1, 255, {2, 2, 2}}},
      {{2, 168, {1, 2, 2}}, {1, 255, {2, 2, 2}}, {1, 255, {2, 2, 2}}},
  };
  return kTable[static_cast<int>(pass)][size / 64];
}

struct Sm80Plan {
  STILLVOX_HOST_DEVICE int threads() const { return 32 * warps[0] * warps[1] * warps[2]; }

  Windows windows;
  Voxel warps;
  Voxel stack_extent;  // One tile wide, and a whole number of tiles deep.
  Voxel stacks;        // In one residue class.
  int64_t blocks;      // One for each head, stack, residue class and item, the head fastest.
  int max_n_tiles;     // In one patch's halo.
  int line_bytes;      // From one y of a stage to the next.
  int stage_bytes;
  // A plane of the bias is its taps, then from `masked_tap` a bank's width of -infinity.
  int masked_tap;
  int bias_plane_bytes;
  // For the bias gradient, each warp has a run of dS for each tap of a plane, then its totals.
  int recorded_offsets;  // The bias offsets below this have such a run.
  int d_score_bytes;
  int bias_gradient_bytes;
  // Where things start in shared memory, after the two stages.
  int bias_start;
  int n_tile_tables_start;
  int bias_gradient_start;
  int shared_bytes;
};

struct DeviceLimits {
  int sms;
  int shared_bytes;  // The most that one block may have.
};

// Nothing if the type is not 16-bit, or if not even one warp's halo fits in shared memory. The plan
// decides which warp computes a patch, never how, so it changes no bit of an output or its
// gradients other than the bias's.
std::optional<Sm80Plan> MakeSm80Plan(const AttentionSpec& spec, Pass pass, bool bias_gradient,
                                     const DeviceLimits& device);

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM80_PLAN_H_
