// How the one-launch kernels share out a 16-bit tensor. A block takes a piece at a
// time: a tile of channels and a chunk of voxels of one item. Plain arithmetic, so that it is
// tested without a GPU.
#ifndef STILLVOX_KERNELS_GROUP_NORM_PIECES_H_
#define STILLVOX_KERNELS_GROUP_NORM_PIECES_H_

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <optional>

#include "kernels/group_norm/tiling.h"

namespace stillvox::kernels::group_norm {

struct Card {
  int processors;
  // The most that a block can have.
  int shared_bytes;
  // Of L2.
  int cache_bytes;
  // Whether it can start a grid's blocks all at once, so that they may wait for one another.
  bool cooperative;
};

// Whether every value counts, and they come eight to a vector.
inline bool IsPacked(const GroupNormProblem& problem, const Card& card) {
  return card.cooperative && problem.mask == nullptr && VectorWidth(problem) == 8;
}

// The most channels in a group that one block takes, and the block's fixed shared memory.
inline constexpr int kSmallGroupChannels = 32;
inline constexpr int kSmallGroupSharedBytes = 9 << 10;

// One block a group, with no more threads than have two vectors each, if both x and dy fit in
// its shared memory.
inline std::optional<Tiling> PackedGroupTiling(const GroupNormProblem& problem, const Card& card) {
  const std::optional<Tiling> whole = GroupTiling(problem);
  if (!IsPacked(problem, card) || !whole || whole->tile_channels > kSmallGroupChannels ||
      !std::has_single_bit<unsigned>(whole->columns)) {
    return std::nullopt;
  }
  const int length = static_cast<int>(ColumnLength(problem));
  const int threads =
      std::clamp<int>(std::bit_ceil<unsigned>(length * whole->columns) / 2, 32, kGroupThreads);
  const int steps = std::max(CeilDiv(length, threads / whole->columns), 1);
  if (steps * threads * 32 > card.shared_bytes - kSmallGroupSharedBytes) return std::nullopt;
  return MakeTiling(problem, whole->columns, steps, threads);
}

// For a kernel whose blocks stay, one on each of the card's processors, and take the pieces of
// all items in turn. Each item is cut so as to occupy them all. Columns are a power of two.
inline std::optional<Tiling> ResidentTiling(const GroupNormProblem& problem, const Card& card) {
  // Smaller groups spend too long on their coefficients, and shorter columns leave lanes idle.
  const int64_t width = CeilDiv(problem.channels, problem.groups);
  const int64_t length = ColumnLength(problem);
  if (!IsPacked(problem, card) || width > kGroupThreads || width * problem.voxels < 1 << 14 ||
      length < 128 || length > 1 << 30) {
    return std::nullopt;
  }
  const int processors = card.processors;
  // Fewer steps do not repay a piece's sums, and more make a thread's float32 sums long.
  constexpr int64_t kFewestSteps = 4, kMostSteps = 256;
  // With channels first a warp has one channel. With channels last a piece takes at least a cache
  // line from each voxel, and two if it is long enough to repay the sums of twice the channels,
  // and they have room.
  int most = kGroupThreads / 32, fewest = 1;
  if (problem.channels_last) {
    const int all = static_cast<int>(std::bit_ceil<uint64_t>(problem.channels / 8));
    const bool is_long = problem.channels / 8 * length > int64_t{24} * processors * kGroupThreads;
    most = std::min(all, is_long && card.shared_bytes >= 128 << 10 ? 16 : 8);
    fewest = std::min(all, 8);
  }
  // Narrower tiles only if they leave clearly less idle.
  Tiling best = {};
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int columns = most; columns >= fewest; columns /= 2) {
    const Tiling fine = MakeTiling(problem, columns, 1, kGroupThreads);
    const int64_t turns = CeilDiv(fine.blocks_per_item(), processors * kMostSteps);
    const int64_t chunks = std::max<int64_t>(turns * processors / fine.tiles, 1);
    const int64_t steps =
        std::clamp(CeilDiv<int64_t>(fine.chunks, chunks), kFewestSteps, kMostSteps);
    const Tiling tiling = MakeTiling(problem, columns, static_cast<int>(steps), kGroupThreads);
    const int64_t time = CeilDiv<int64_t>(tiling.blocks_per_item(), processors) * steps;
    if (time < least - least / 16) {
      least = time;
      best = tiling;
    }
  }
  return best;
}

// Divides numbers under 2^31 by a multiplication.
class Divisor {
 public:
  explicit Divisor(uint32_t divisor)
      : shift_(31 + std::bit_width(divisor - 1)),
        factor_(CeilDiv<uint64_t>(uint64_t{1} << shift_, divisor)) {}

  STILLVOX_HOST_DEVICE int Quotient(uint32_t value) const {
    return static_cast<int>(uint64_t{value} * factor_ >> shift_);
  }

 private:
  uint32_t shift_;
  uint32_t factor_;
};

struct Piece {
  int item, chunk, tile;
};

// The vectors that one thread has in a piece.
struct Run {
  int steps;
  // The first one's index, in vectors.
  int64_t vector;
};

// A Tiling whose columns are a power of two, in a form that takes a thread few instructions. Its
// chunks are interleaved, so that the blocks move through memory side by side.
struct Pieces : Tiling {
  Pieces(const GroupNormProblem& problem, const Tiling& tiling)
      : Tiling(tiling),
        count(static_cast<int>(problem.items * blocks_per_item())),
        column_bits(std::countr_zero<unsigned>(columns)),
        row_bits(std::countr_zero<unsigned>(rows)),
        length(static_cast<int>(ColumnLength(problem))),
        breadth(static_cast<int>(problem.channels / (problem.channels_last ? width : 1))),
        step_rows(rows * chunks),
        step_vectors(int64_t{step_rows} * (problem.channels_last ? breadth : 1)),
        by_tiles(tiles),
        by_chunks(chunks),
        by_step(step_rows) {}

  STILLVOX_HOST_DEVICE Piece At(int index) const {
    const int rest = by_tiles.Quotient(index);
    const int item = by_chunks.Quotient(rest);
    return {item, rest - item * chunks, index - rest * tiles};
  }

  STILLVOX_HOST_DEVICE int Column(bool last, int thread) const {
    return last ? thread & (columns - 1) : thread >> row_bits;
  }

  STILLVOX_HOST_DEVICE int Row(bool last, int thread) const {
    return last ? thread >> column_bits : thread & (rows - 1);
  }

  STILLVOX_HOST_DEVICE Run RunOf(const Piece& piece, bool last, int thread) const {
    const int column = piece.tile * columns + Column(last, thread);
    const int row = piece.chunk * rows + Row(last, thread);
    const int left =
        column < breadth && row < length ? by_step.Quotient(length - row + step_rows - 1) : 0;
    return {left, last ? (int64_t{piece.item} * length + row) * breadth + column
                       : int64_t{piece.item * breadth + column} * length + row};
  }

  // In all items.
  int count;
  int column_bits, row_bits;
  // An item's rows and columns of vectors.
  int length, breadth;
  // From one of a thread's vectors to the next.
  int step_rows;
  int64_t step_vectors;
  Divisor by_tiles, by_chunks, by_step;
};

// What a resident kernel may declare beside its dynamic shared memory.
inline constexpr int kResidentSharedBytes = 7 << 10;
// Of each thread, which makes 64 KB a processor.
inline constexpr int kLoadsInFlight = 8;

// A resident block's dynamic shared memory holds its sums, and then a ring. Each slot of that has a
// vector of each of the `inputs` for each thread.
struct RingPlan {
  RingPlan(const GroupNormProblem& problem, const Tiling& tiling, const Card& card, int inputs)
      : pieces(problem, tiling) {
    // First 16 bytes for each warp's part of a channel, and later 32 for each channel of a group.
    const int parts = (problem.channels_last ? kGroupThreads : tiling.rows) / 32;
    const int width = static_cast<int>(CeilDiv(problem.channels, problem.groups));
    sums_bytes = CeilDiv(std::max(16 * parts * tiling.tile_channels, 32 * width), 128) * 128;
    const int slot_bytes = inputs * kGroupThreads * 16;
    slots = (card.shared_bytes - kResidentSharedBytes - sums_bytes) / slot_bytes;
    shared_bytes = sums_bytes + slots * slot_bytes;
    cached_steps = card.cache_bytes / 3 * 2 / (slot_bytes * card.processors);
  }

  Pieces pieces;
  int sums_bytes;
  // Enough for the loads in flight.
  int slots;
  int shared_bytes;
  // How many of a block's steps L2 should keep for it.
  int cached_steps;
};

}  // namespace stillvox::kernels::group_norm

#endif  // STILLVOX_KERNELS_GROUP_NORM_PIECES_H_
