// How the CUDA kernels tile a tensor. This needs no CUDA, so that it is tested without a GPU.
// Nothing here depends on the number of items, and so neither do an item's bits.
#ifndef STILLVOX_KERNELS_GROUP_NORM_TILING_H_
#define STILLVOX_KERNELS_GROUP_NORM_TILING_H_

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "kernels/group_norm/group_norm.h"

namespace stillvox::kernels::group_norm {

inline constexpr int kThreads = 256;
// Of a block that takes a whole group, and the most vectors that each of them holds.
inline constexpr int kGroupThreads = 512;
inline constexpr int kGroupSteps = 8;

// A block takes a tile of channels and a chunk of voxels. Its threads form `columns` across the
// channels and `rows` along the voxels, and each loads up to `steps` vectors.
struct Tiling {
  // Elements in a vector: neighbouring channels if they are last, else neighbouring voxels.
  int width;
  int columns;
  int rows;
  int steps;
  int tile_channels;
  int tiles;
  int chunks;

  int64_t blocks_per_item() const { return int64_t{tiles} * chunks; }
};

// 16 bytes, if the fastest axis is a whole number of them.
inline int VectorWidth(const GroupNormProblem& problem) {
  const int width = 16 / SizeOf(problem.type);
  return (problem.channels_last ? problem.channels : problem.voxels) % width == 0 ? width : 1;
}

// Vectors along the voxels of one column.
inline int64_t ColumnLength(const GroupNormProblem& problem) {
  return problem.channels_last ? problem.voxels : problem.voxels / VectorWidth(problem);
}

inline Tiling MakeTiling(const GroupNormProblem& problem, int columns, int steps,
                         int threads = kThreads) {
  const int width = VectorWidth(problem);
  const int rows = threads / columns;
  const int tile_channels = problem.channels_last ? columns * width : columns;
  const int64_t chunks = CeilDiv<int64_t>(ColumnLength(problem), rows * steps);
  return {width,
          columns,
          rows,
          steps,
          tile_channels,
          static_cast<int>(CeilDiv<int64_t>(problem.channels, tile_channels)),
          static_cast<int>(std::max<int64_t>(chunks, 1))};
}

// For a pass that gives each thread `steps` vectors.
inline Tiling StreamTiling(const GroupNormProblem& problem, int steps) {
  if (problem.channels_last) {
    // 16 columns are two cache lines; more would only add partial results to write.
    const int64_t vectors = problem.channels / VectorWidth(problem);
    const int64_t columns = CeilDiv<int64_t>(vectors, CeilDiv<int64_t>(vectors, 16));
    return MakeTiling(problem, static_cast<int>(columns), steps);
  }
  const uint64_t rows = std::clamp<int64_t>(ColumnLength(problem) / steps, 1, kThreads);
  return MakeTiling(problem, kThreads / static_cast<int>(std::bit_ceil(rows)), steps);
}

// For a pass that reduces. About 512 blocks an item fill a large device and leave few partial
// results. The cap keeps a thread's float32 sums short.
inline Tiling ReduceTiling(const GroupNormProblem& problem) {
  const int64_t vectors = problem.channels * problem.voxels / VectorWidth(problem);
  const int64_t steps = std::clamp<int64_t>(vectors / (512 * kThreads), 16, 64);
  return StreamTiling(problem, static_cast<int>(steps / 4 * 4));
}

// For a pass that writes, where short blocks cost nothing and leave the least idle tail.
inline Tiling ApplyTiling(const GroupNormProblem& problem) { return StreamTiling(problem, 8); }

// One block a group, if groups are small enough for that to beat three launches.
inline std::optional<Tiling> GroupTiling(const GroupNormProblem& problem) {
  const int64_t channels = CeilDiv(problem.channels, problem.groups);
  const int64_t per_column = problem.channels_last ? VectorWidth(problem) : 1;
  if (channels % per_column != 0 || channels > kThreads) return std::nullopt;
  const int columns = static_cast<int>(channels / per_column);
  const int64_t steps = CeilDiv<int64_t>(ColumnLength(problem), kGroupThreads / columns);
  if (steps > kGroupSteps) return std::nullopt;
  return MakeTiling(problem, columns, std::max(static_cast<int>(steps), 1), kGroupThreads);
}

// The vectors that one thread visits.
struct ThreadSlice {
  STILLVOX_HOST_DEVICE ThreadSlice(const GroupNormProblem& problem, const Tiling& tiling,
                                   bool channels_last, unsigned block, unsigned thread)
      : tile(block % tiling.tiles),
        chunk(block / tiling.tiles % tiling.chunks),
        item(block / tiling.tiles / tiling.chunks),
        column(channels_last ? thread % tiling.columns : thread / tiling.rows),
        row(channels_last ? thread / tiling.columns : thread % tiling.rows),
        channel(tile * tiling.tile_channels + column * (channels_last ? tiling.width : 1)),
        in_tile(column < tiling.columns && row < tiling.rows),
        voxel_step(tiling.rows * (channels_last ? 1 : tiling.width)),
        element_step(channels_last ? voxel_step * problem.channels : voxel_step) {
    const int64_t first =
        int64_t{chunk} * tiling.steps * voxel_step + row * (channels_last ? 1 : tiling.width);
    const int64_t rest = problem.voxels - first;
    if (in_tile && channel < problem.channels && rest > 0) {
      const bool whole = rest >= tiling.steps * voxel_step;
      steps = whole ? tiling.steps : CeilDiv(static_cast<int>(rest), voxel_step);
    }
    voxel = item * problem.voxels + first;
    element = channels_last ? voxel * problem.channels + channel
                            : (item * problem.channels + channel) * problem.voxels + first;
  }

  int tile, chunk, item, column, row;
  // The first vector's first channel.
  int64_t channel;
  bool in_tile;
  int voxel_step;
  int64_t element_step;
  int steps = 0;
  // The first vector's index in the mask and in x.
  int64_t voxel, element;
};

}  // namespace stillvox::kernels::group_norm

#endif  // STILLVOX_KERNELS_GROUP_NORM_TILING_H_
