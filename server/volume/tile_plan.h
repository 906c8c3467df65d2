// How a volume is cut into overlapping tiles, and where their results meet.
#ifndef STILLVOX_SERVER_VOLUME_TILE_PLAN_H_
#define STILLVOX_SERVER_VOLUME_TILE_PLAN_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "server/volume/extent.h"

namespace stillvox {

// Whether every volume can be cut by this rule.
absl::Status CheckTileRule(const TileRule& rule);

// A box that two, four or eight tiles share, and across which they are blended.
struct Seam {
  Box box;
  // 1 or 2 along each axis.
  Extent tiles;
  // Where its values start when all seams are stored one after another, each with an array of its
  // box from every one of its tiles, x fastest.
  int64_t offset = 0;
  // Which of those arrays comes from the tile that the seam was asked of.
  int64_t place = 0;

  int64_t values() const { return box.voxels() * tiles.voxels(); }
  // No other of its tiles comes later in the grid.
  bool is_last() const { return place + 1 == tiles.voxels(); }
};

// A grid of tiles. It depends on its three arguments alone. Tiles at one z form a slab.
class TilePlan {
 public:
  // `rule` has passed CheckTileRule. `shift` moves the cuts; an axis without cuts ignores it.
  TilePlan(const Extent& volume, const TileRule& rule, const Extent& shift = {});

  int64_t slabs() const { return std::ssize(z_.segments); }
  int64_t tiles_per_slab() const { return std::ssize(x_.segments) * std::ssize(y_.segments); }
  // The voxels of all tiles together, without the network's padding.
  int64_t tile_voxels() const { return x_.covered * y_.covered * z_.covered; }
  // Those of all seams together.
  int64_t seam_values() const;

  Box tile(int64_t slab, int64_t index) const;
  // The part of a tile that no other has a say in. It may be empty. These parts and the seams
  // together hold each voxel of the volume once.
  Box core(int64_t slab, int64_t index) const;
  // The seams around that part: at most 26, and none of them empty.
  std::vector<Seam> seams(int64_t slab, int64_t index) const;

  // How many slabs lie wholly within the first `slices` slices.
  int64_t SlabsWithin(int64_t slices) const;
  // How many slices depend on the first `slabs` slabs only.
  int64_t SlicesFinishedBy(int64_t slabs) const;

 private:
  struct Interval {
    int64_t begin = 0;
    int64_t size = 0;
  };

  struct Segment {
    Interval whole;
    // The seam with the segment before takes the `overlap` voxels just below this.
    Interval core;
  };

  struct Axis {
    Axis() = default;
    Axis(int64_t length, int64_t count, int64_t shift, const TileRule& rule);

    // The sum of the segments' sizes.
    int64_t covered = 0;
    std::vector<Segment> segments;
  };

  Extent PlaceOf(int64_t slab, int64_t index) const;
  Box BoxOf(const Extent& place, Interval Segment::* part) const;
  // The room that the tiles before `place` take if each has its core and, `copies` times, the seams
  // below it along each axis.
  int64_t RoomBefore(const Extent& place, int64_t copies) const;
  // The seam below the tile at `place` along the axes whose bits `axes` has, x lowest.
  Seam SeamBelow(const Extent& place, int axes) const;

  int64_t overlap_;
  Axis x_, y_, z_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_VOLUME_TILE_PLAN_H_
