// The arithmetic on voxels, a quad at a time, for the CPU and CUDA alike.
#ifndef STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_VOXEL_STEPS_H_
#define STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_VOXEL_STEPS_H_

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "server/models/residual_unet/kernels/work.h"

// An array stays in registers only if the loops over it are unrolled.
#if defined(__CUDA_ARCH__)
#define STILLVOX_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define STILLVOX_UNROLL
#else
#define STILLVOX_UNROLL _Pragma("GCC unroll 16")
#endif

namespace stillvox::kernels::tile {

// Relative to a tile's root mean square: the least sigma that the network is told of.
inline constexpr float kLeastSigma = 1e-4F;

// The workspace's image has -0 where a voxel is not live and +0 where a live one is zero, so one
// array gives both the values and the mask.
inline constexpr float kDead = -0.0F;

STILLVOX_HOST_DEVICE bool IsLive(float voxel) {
  return std::bit_cast<uint32_t>(voxel) != 0x80000000U;
}

STILLVOX_HOST_DEVICE bool IsAnyLive(const Quad& quad) {
  return IsLive(quad.at[0]) || IsLive(quad.at[1]) || IsLive(quad.at[2]) || IsLive(quad.at[3]);
}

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

// Whether a voxel is in the tile and in a live brick.
STILLVOX_HOST_DEVICE bool IsInside(const Work& work, int tile, int x, int y, int z) {
  if (!Contains(work.extent, x, y, z)) return false;
  return work.live_bricks == nullptr ||
         work.live_bricks[int64_t{tile} * work.brick_count +
                          Offset(work.bricks, x / kBrick, y / kBrick, z / kBrick)] != 0;
}

// Whether a voxel that is zero was zeroed by a scanner or a skull strip. Rician noise is not zero
// where there is signal; rounded Gaussian noise can be, but seldom in clusters of three.
STILLVOX_HOST_DEVICE bool IsBackground(const Work& work, int index, const Tile& tile, int x, int y,
                                       int z) {
  if (tile.raw) return false;
  if (tile.rician) return true;
  int zeros = 0;
  for (int row = 0; row < 9 && zeros < 3; ++row) {
    const int ny = y + row % 3 - 1;
    const int nz = z + row / 3 - 1;
    for (int nx = x - 1; nx <= x + 1; ++nx) {
      zeros +=
          IsInside(work, index, nx, ny, nz) && tile.image[Offset(work.extent, nx, ny, nz)] == 0;
    }
  }
  return zeros >= 3;
}

// Fills the workspace's image, and sums the squares and the live voxels.
struct LoadPass {
  STILLVOX_HOST_DEVICE Sums Visit(const Work& work, int index, const TileState& state,
                                  int quad) const {
    const Point p = work.QuadAt(quad);
    Quad image = {{kDead, kDead, kDead, kDead}};
    double squares = 0;
    int live = 0;
    if (IsInside(work, index, p.x * kCell, p.y, p.z)) {
      const Unpadded part(work.extent, p);
      const Quad source = part.Read(state.tile.image);
      // Background mostly comes in whole quads, whose middle voxels need no look around.
      const bool blank = !state.tile.raw && part.Has(3) && source.at[0] == 0 && source.at[1] == 0 &&
                         source.at[2] == 0 && source.at[3] == 0;
      STILLVOX_UNROLL
      for (int i = 0; i < kCell; ++i) {
        const float value = source.at[i];
        if (value != 0) {
          image.at[i] = value;
          squares += double{value} * value;
        } else if (part.Has(i) && !(blank && (i == 1 || i == 2)) &&
                   !IsBackground(work, index, state.tile, p.x * kCell + i, p.y, p.z)) {
          image.at[i] = 0;
        }
        live += IsLive(image.at[i]);
      }
    }
    work.image[work.QuadIndex(index, quad)] = image;
    return {squares, static_cast<double>(live)};
  }

  STILLVOX_HOST_DEVICE void Conclude(int /*index*/, const Sums& sums, TileState& state) const {
    const double rms = std::sqrt(sums.first / std::fmax(sums.second, 1.0));
    state.live_voxels = static_cast<int>(sums.second);
    state.rms = static_cast<float>(Clamp<double>(rms, FLT_MIN, FLT_MAX));
    state.scale = 1 / state.rms;
  }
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

STILLVOX_HOST_DEVICE float RelativeSigma(float sigma, const TileState& state) {
  return Clamp(sigma * state.scale, kLeastSigma, 1 / kLeastSigma);
}

// Fills the workspace's sigma, and sums it over the live voxels, as it is and relative to rms.
struct SigmaPass {
  STILLVOX_HOST_DEVICE Sums Visit(const Work& work, int index, const TileState& state,
                                  int quad) const {
    const Tile& tile = state.tile;
    const Point p = work.QuadAt(quad);
    const Unpadded part(work.extent, p);
    const Quad image = work.image[work.QuadIndex(index, quad)];
    Quad sigma = {{tile.sigma, tile.sigma, tile.sigma, tile.sigma}};
    if (tile.sigma_map != nullptr) {
      sigma = part.Read(tile.sigma_map);
    } else if (state.estimates()) {
      sigma = Upsample(work.cell_sigma + work.CellIndex(index, 0), work.cells, p);
      STILLVOX_UNROLL
      for (float& value : sigma.at) value = Clamp(value * state.rms, 0.0F, FLT_MAX);
    }
    if (tile.applied_sigma != nullptr) part.Write(sigma, tile.applied_sigma);
    if (!IsAnyLive(image)) return {};
    work.sigma[work.QuadIndex(index, quad)] = sigma;
    double absolute = 0;
    float relative = 0;
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) {
      if (!IsLive(image.at[i])) continue;
      absolute += sigma.at[i];
      relative += RelativeSigma(sigma.at[i], state);
    }
    return {absolute, relative};
  }

  STILLVOX_HOST_DEVICE void Conclude(int index, const Sums& sums, TileState& state) const {
    const double count = state.live_voxels > 0 ? state.live_voxels : 1;
    state.typical = Clamp(static_cast<float>(sums.second / count), kLeastSigma, FLT_MAX);
    float* conditions = prepared.conditions + index * TileBatch::kConditions;
    conditions[0] = std::log(state.typical) / 2 + 1;
    conditions[1] = state.tile.rician ? 1 : 0;
    conditions[2] = state.estimates() ? 1 : 0;
    prepared.summaries[index] = {sums.first / count, state.live_voxels};
  }

  PreparedTiles prepared;
};

// A quad of the workspace's image with the voxel on either side of it. Outside is dead.
struct Row {
  static constexpr int kLength = kCell + 2;

  STILLVOX_HOST_DEVICE Row(const Work& work, int tile, int x, int y, int z) {
    // Loads are clamped and not skipped, so that those of many rows can be under way at once.
    const int near_y = Clamp(y, 0, work.padded.y - 1);
    const int near_z = Clamp(z, 0, work.padded.z - 1);
    const Quad* quad = work.image + work.QuadIndex(tile, 0) +
                       ((near_z * work.padded.y + near_y) * work.cells.x + x);
    const bool inside = near_y == y && near_z == z;
    const int left = x > 0 ? 1 : 0;
    const int right = x + 1 < work.cells.x ? 1 : 0;
    const Quad middle = *quad;
    const float before = quad[-left].at[kCell - 1];
    const float after = quad[right].at[0];
    at[0] = inside && left != 0 ? before : kDead;
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) at[i + 1] = inside ? middle.at[i] : kDead;
    at[kLength - 1] = inside && right != 0 ? after : kDead;
  }

  float at[kLength];
};

struct QuadFeatures {
  float at[kCell][TileBatch::kFeatures];
};

STILLVOX_HOST_DEVICE QuadFeatures FeaturesOf(const Work& work, int index, const TileState& state,
                                             int quad) {
  QuadFeatures features = {};
  const Quad image = work.image[work.QuadIndex(index, quad)];
  if (!IsAnyLive(image)) return features;
  const Quad sigma = work.sigma[work.QuadIndex(index, quad)];
  const Point p = work.QuadAt(quad);
  float sums[Row::kLength] = {};
  int counts[Row::kLength] = {};
  STILLVOX_UNROLL
  for (int r = 0; r < 9; ++r) {
    const Row row(work, index, p.x, p.y + r % 3 - 1, p.z + r / 3 - 1);
    STILLVOX_UNROLL
    for (int i = 0; i < Row::kLength; ++i) {
      sums[i] += row.at[i] * state.scale;
      counts[i] += IsLive(row.at[i]);
    }
  }
  const float per_typical = 1 / state.typical;
  STILLVOX_UNROLL
  for (int i = 0; i < kCell; ++i) {
    if (!IsLive(image.at[i])) continue;
    const float x = image.at[i] * state.scale;
    const float relative = RelativeSigma(sigma.at[i], state);
    const float local = (sums[i] + sums[i + 1] + sums[i + 2]) /
                        static_cast<float>(counts[i] + counts[i + 1] + counts[i + 2]);
    features.at[i][0] = x;
    // Fine detail in units of sigma, which 16 bits would lose beside a bright image.
    features.at[i][1] = 2 * std::asinh((x - local) / (2 * relative));
    features.at[i][2] = Clamp(relative * per_typical, 0.0F, 16.0F);
    // How near a voxel is to the Rician noise floor.
    if (state.tile.rician) {
      features.at[i][3] = relative / std::sqrt(local * local + relative * relative);
    }
  }
  return features;
}

// Subtracts the noise. `read_noise(i)` gives the batch's quad i of it.
template <typename ReadNoise>
STILLVOX_HOST_DEVICE void FinishQuad(const Work& work, int index, const Tile& tile, int quad,
                                     const ReadNoise& read_noise) {
  const int64_t at = work.QuadIndex(index, quad);
  const Quad image = work.image[at];
  Quad result = {};
  if (IsAnyLive(image)) {
    const Quad sigma = work.sigma[at];
    const Quad noise = read_noise(at);
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) {
      if (!IsLive(image.at[i])) continue;
      result.at[i] =
          Clamp(image.at[i] - noise.at[i] * sigma.at[i], tile.rician ? 0 : -FLT_MAX, FLT_MAX);
    }
  }
  Unpadded(work.extent, work.QuadAt(quad)).Write(result, tile.image);
}

}  // namespace stillvox::kernels::tile

#endif  // STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_VOXEL_STEPS_H_
