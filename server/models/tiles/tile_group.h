#ifndef STILLVOX_SERVER_MODELS_TILES_TILE_GROUP_H_
#define STILLVOX_SERVER_MODELS_TILES_TILE_GROUP_H_

#include <cstdint>
#include <span>
#include <vector>

#include "server/engine/backend.h"
#include "server/models/tiles/tile_extent.h"

namespace stillvox {

// Tiles that go through a UNet together, in the memory of one full tile. They have one extent and
// one number of parts, and either all or none of them have dead bricks.
struct TileGroup {
  std::vector<TileTask*> tasks;
  kernels::TileExtent extent;
  kernels::TileExtent padded;
  // Empty unless there are dead bricks: each tile's mask over the padded extent. A brick that holds
  // only padding is dead.
  std::vector<uint8_t> bricks;
  // Every brick is dead.
  bool is_masked_out = false;
};

// Errors are torch's exceptions.
std::vector<TileGroup> GroupTiles(std::span<TileTask> tasks, const TileRule& tiling,
                                  int most_tiles);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_TILES_TILE_GROUP_H_
