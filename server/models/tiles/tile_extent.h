#ifndef STILLVOX_SERVER_MODELS_TILES_TILE_EXTENT_H_
#define STILLVOX_SERVER_MODELS_TILES_TILE_EXTENT_H_

#include <string>

#include "kernels/common/types.h"

namespace stillvox::kernels {

// The extent of a tile as kernels count it, in voxels, cells or bricks.
struct TileExtent {
  int x = 0;
  int y = 0;
  int z = 0;
};

STILLVOX_HOST_DEVICE int Count(const TileExtent& extent) { return extent.x * extent.y * extent.z; }

inline TileExtent InUnits(const TileExtent& extent, int side) {
  return {CeilDiv(extent.x, side), CeilDiv(extent.y, side), CeilDiv(extent.z, side)};
}

inline std::string Show(const TileExtent& extent) {
  return std::to_string(extent.x) + "x" + std::to_string(extent.y) + "x" + std::to_string(extent.z);
}

}  // namespace stillvox::kernels

#endif  // STILLVOX_SERVER_MODELS_TILES_TILE_EXTENT_H_
