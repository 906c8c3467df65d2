#ifndef STILLVOX_SERVER_VOLUME_BRICKS_H_
#define STILLVOX_SERVER_VOLUME_BRICKS_H_

#include <cstdint>
#include <vector>

#include "server/volume/extent.h"

namespace stillvox {

// A brick is live if a voxel of the mask lies in it or this near to it, so that each of those
// voxels has context on all sides.
inline constexpr int64_t kBrickMargin = 2;

struct LiveBricks {
  // The smallest part of the tile that holds them all; empty if there are none.
  Box box;
  // 1 or 0 for each brick of that box, x fastest; empty if all are live.
  std::vector<uint8_t> flags;
};

// `mask` has a byte for each voxel of `volume`, of which only those in `tile` are read.
LiveBricks FindLiveBricks(const uint8_t* mask, const Extent& volume, const Box& tile);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_VOLUME_BRICKS_H_
