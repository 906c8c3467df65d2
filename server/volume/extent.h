#ifndef STILLVOX_SERVER_VOLUME_EXTENT_H_
#define STILLVOX_SERVER_VOLUME_EXTENT_H_

#include <cstdint>

#include "kernels/volume/box.h"

namespace stillvox {

using kernels::volume::Box;
using kernels::volume::Extent;
using kernels::volume::kAxes;

// The side of the cubes, counted from a tile's corner, that a mask keeps or drops whole.
inline constexpr int64_t kBrick = 8;

// How a model wants volumes to be cut.
struct TileRule {
  // The network pads a tile up to a multiple of this on each axis.
  int64_t multiple = 1;
  // Neighbouring tiles share at least this many voxels, across which they are blended.
  int64_t overlap = 0;
  // The most voxels in one tile, with its padding and through all of its frames.
  int64_t max_voxels = 0;
  // Unless zero: the network takes this extent only, and pads a smaller tile up to it.
  Extent fixed;
  // The network works on columns of this side in x and y, so a part of one costs as much as all.
  int64_t column = 1;

  constexpr bool is_fixed() const { return fixed != Extent{}; }

  // The rule for one frame of a tile that has this many.
  constexpr TileRule ForFrames(int64_t frames) const {
    TileRule rule = *this;
    rule.max_voxels /= frames;
    return rule;
  }
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_VOLUME_EXTENT_H_
