#include "server/volume/bricks.h"

#include <algorithm>
#include <utility>

#include "kernels/common/cpu_scalar.h"

namespace stillvox {
namespace {

using kernels::CeilDiv;

// The voxels along an axis of the tile that can make a brick live.
std::pair<int64_t, int64_t> Reach(int64_t brick, int64_t length) {
  return {std::max<int64_t>(brick * kBrick - kBrickMargin, 0),
          std::min((brick + 1) * kBrick + kBrickMargin, length)};
}

// Merges all rows within reach of a row of bricks.
STILLVOX_CPU_CLONES void MergeRows(const uint8_t* corner, const Extent& volume, const Extent& tile,
                                   int64_t brick_y, int64_t brick_z, uint8_t* __restrict merged) {
  const int64_t width = tile.x;
  const auto [first_y, end_y] = Reach(brick_y, tile.y);
  const auto [first_z, end_z] = Reach(brick_z, tile.z);
  std::fill_n(merged, width, 0);
  for (int64_t z = first_z; z < end_z; ++z) {
    for (int64_t y = first_y; y < end_y; ++y) {
      const uint8_t* row = corner + (z * volume.y + y) * volume.x;
      for (int64_t x = 0; x < width; ++x) merged[x] |= row[x];
    }
  }
}

}  // namespace

LiveBricks FindLiveBricks(const uint8_t* mask, const Extent& volume, const Box& tile) {
  const uint8_t* corner = mask + Box{{}, volume}.IndexOf(tile.origin);
  Box grid;
  for (const auto axis : kAxes) grid.extent.*axis = CeilDiv(tile.extent.*axis, kBrick);
  std::vector<uint8_t> flags(grid.voxels());
  std::vector<uint8_t> merged(tile.extent.x);
  Extent low = grid.extent;
  Extent high;
  for (Extent at; at.z < grid.extent.z; ++at.z) {
    for (at.y = 0; at.y < grid.extent.y; ++at.y) {
      MergeRows(corner, volume, tile.extent, at.y, at.z, merged.data());
      for (at.x = 0; at.x < grid.extent.x; ++at.x) {
        const auto [first, end] = Reach(at.x, tile.extent.x);
        if (*std::max_element(merged.begin() + first, merged.begin() + end) == 0) continue;
        flags[grid.IndexOf(at)] = 1;
        for (const auto axis : kAxes) {
          low.*axis = std::min(low.*axis, at.*axis);
          high.*axis = std::max(high.*axis, at.*axis + 1);
        }
      }
    }
  }
  LiveBricks live;
  if (high.x == 0) return live;
  for (const auto axis : kAxes) {
    live.box.origin.*axis = tile.origin.*axis + low.*axis * kBrick;
    live.box.extent.*axis = std::min(high.*axis * kBrick, tile.extent.*axis) - low.*axis * kBrick;
  }
  for (Extent at = low; at.z < high.z; ++at.z) {
    for (at.y = low.y; at.y < high.y; ++at.y) {
      const auto row = flags.begin() + grid.IndexOf(at);
      live.flags.insert(live.flags.end(), row, row + (high.x - low.x));
    }
  }
  if (std::ranges::min(live.flags) != 0) live.flags.clear();
  return live;
}

}  // namespace stillvox
