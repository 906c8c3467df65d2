// How the kernels around a UNet address a tile, on the CPU and CUDA alike. They pad it to whole
// cells, and take one row of a cell at a time.
#ifndef STILLVOX_SERVER_MODELS_TILES_QUADS_H_
#define STILLVOX_SERVER_MODELS_TILES_QUADS_H_

#include <cstdint>

#include "kernels/common/types.h"
#include "server/models/tiles/tile_extent.h"

// An array stays in registers only if the loops over it are unrolled.
#if defined(__CUDA_ARCH__)
#define STILLVOX_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define STILLVOX_UNROLL
#else
#define STILLVOX_UNROLL _Pragma("GCC unroll 16")
#endif

// A CPU's compiler vectorises such a loop instead. STILLVOX_KEEP_LOOP is for one whose body is
// long.
#if defined(__CUDA_ARCH__)
#define STILLVOX_UNROLL_ON_CUDA _Pragma("unroll")
#define STILLVOX_KEEP_LOOP _Pragma("unroll 1")
#else
#define STILLVOX_UNROLL_ON_CUDA
#define STILLVOX_KEEP_LOOP
#endif

namespace stillvox::kernels::tile {

// The side of the cells on which noise is estimated.
inline constexpr int kCell = 4;

// Four neighbours along x, which are one row of a cell: the unit of work on voxels.
struct alignas(16) Quad {
  float at[kCell];
};

struct alignas(8) Pair {
  float first;
  float second;
};

struct Point {
  int x;
  int y;
  int z;
};

// Keeps NaN, so that a broken network is seen.
template <typename T>
STILLVOX_HOST_DEVICE T Clamp(T value, T least, T most) {
  return value < least ? least : value > most ? most : value;
}

STILLVOX_HOST_DEVICE bool Contains(const TileExtent& extent, int x, int y, int z) {
  return x >= 0 && x < extent.x && y >= 0 && y < extent.y && z >= 0 && z < extent.z;
}

STILLVOX_HOST_DEVICE int Offset(const TileExtent& extent, int x, int y, int z) {
  return (z * extent.y + y) * extent.x + x;
}

// The part of a quad that a tile's own, unpadded arrays hold.
class Unpadded {
 public:
  STILLVOX_HOST_DEVICE Unpadded(const TileExtent& extent, const Point& p)
      : length_(Contains(extent, p.x * kCell, p.y, p.z) ? extent.x - p.x * kCell : 0),
        offset_(length_ > 0 ? Offset(extent, p.x * kCell, p.y, p.z) : 0) {}

  STILLVOX_HOST_DEVICE bool Has(int i) const { return i < length_; }

  // Of the first voxel.
  STILLVOX_HOST_DEVICE int offset() const { return offset_; }

  STILLVOX_HOST_DEVICE Quad Read(const float* array) const {
    const float* first = array + offset_;
    if (IsWhole(first)) return *reinterpret_cast<const Quad*>(first);
    Quad quad;
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) quad.at[i] = Has(i) ? first[i] : 0;
    return quad;
  }

  STILLVOX_HOST_DEVICE void Write(const Quad& quad, float* array) const {
    float* first = array + offset_;
    if (IsWhole(first)) {
      *reinterpret_cast<Quad*>(first) = quad;
      return;
    }
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) {
      if (Has(i)) first[i] = quad.at[i];
    }
  }

 private:
  STILLVOX_HOST_DEVICE bool IsWhole(const float* first) const {
    return length_ >= kCell && reinterpret_cast<uintptr_t>(first) % alignof(Quad) == 0;
  }

  int length_;
  int offset_;
};

// A quad of a padded tile with the voxel on either side of it. `p.x` counts quads.
struct Row {
  static constexpr int kLength = kCell + 2;

  STILLVOX_HOST_DEVICE Row(const Quad* tile, const TileExtent& padded, const Point& p,
                           float outside) {
    // Loads are clamped and not skipped, so that those of many rows can be under way at once.
    const int near_y = Clamp(p.y, 0, padded.y - 1);
    const int near_z = Clamp(p.z, 0, padded.z - 1);
    const int quads = padded.x / kCell;
    const Quad* quad = tile + ((near_z * padded.y + near_y) * quads + p.x);
    const bool inside = near_y == p.y && near_z == p.z;
    const int left = p.x > 0 ? 1 : 0;
    const int right = p.x + 1 < quads ? 1 : 0;
    const Quad middle = *quad;
    const float before = quad[-left].at[kCell - 1];
    const float after = quad[right].at[0];
    at[0] = inside && left != 0 ? before : outside;
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) at[i + 1] = inside ? middle.at[i] : outside;
    at[kLength - 1] = inside && right != 0 ? after : outside;
  }

  float at[kLength];
};

// The two cells whose centres a voxel lies between along one axis, and the second one's weight.
struct Between {
  STILLVOX_HOST_DEVICE Between(int voxel, int cells) {
    const int shifted = voxel + kCell / 2;
    low = Clamp(shifted / kCell - 1, 0, cells - 1);
    high = Clamp(shifted / kCell, 0, cells - 1);
    weight = (static_cast<float>(shifted % kCell) + 0.5F) / kCell;
  }

  int low;
  int high;
  float weight;
};

STILLVOX_HOST_DEVICE float Mix(float a, float b, float weight) {
  return a * (1 - weight) + b * weight;
}

// Trilinear, between the cells' centres.
STILLVOX_HOST_DEVICE Quad Upsample(const float* values, const TileExtent& cells, const Point& p) {
  const Between y(p.y, cells.y);
  const Between z(p.z, cells.z);
  float column[3];
  STILLVOX_UNROLL
  for (int i = 0; i < 3; ++i) {
    const int x = Clamp(p.x + i - 1, 0, cells.x - 1);
    const auto plane = [&](int at) {
      return Mix(values[Offset(cells, x, y.low, at)], values[Offset(cells, x, y.high, at)],
                 y.weight);
    };
    column[i] = Mix(plane(z.low), plane(z.high), z.weight);
  }
  return {{Mix(column[0], column[1], 0.625F), Mix(column[0], column[1], 0.875F),
           Mix(column[1], column[2], 0.125F), Mix(column[1], column[2], 0.375F)}};
}

}  // namespace stillvox::kernels::tile

#endif  // STILLVOX_SERVER_MODELS_TILES_QUADS_H_
