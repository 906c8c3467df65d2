// The arithmetic on voxels, a quad at a time, for the CPU and CUDA alike.
#ifndef STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_VOXEL_STEPS_H_
#define STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_VOXEL_STEPS_H_

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "server/models/residual_unet/kernels/work.h"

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
    const Row row(work.image + work.QuadIndex(index, 0), work.padded,
                  {p.x, p.y + r % 3 - 1, p.z + r / 3 - 1}, kDead);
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
