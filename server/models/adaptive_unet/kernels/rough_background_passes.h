// Finds the backgrounds that are not flat: a faint ripple, and a fitted map's wild values. A cell's
// roughness is its mean absolute high-pass value, and thresholds are multiples of the tissue's.
// rough_background.py is the reference, and gives the reasons.
#ifndef STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_ROUGH_BACKGROUND_PASSES_H_
#define STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_ROUGH_BACKGROUND_PASSES_H_

#include <cmath>
#include <cstdint>

#include "server/models/adaptive_unet/kernels/background_passes.h"
#include "server/models/adaptive_unet/kernels/cell_passes.h"
#include "server/models/adaptive_unet/kernels/work.h"

namespace stillvox::kernels::adaptive {

inline constexpr double kLeastTissue = 0.02;
inline constexpr double kLeastBackground = 0.1;
inline constexpr float kRipple = 0.003F;
inline constexpr float kRippleTolerance = 0.01F;

// Runs a pass only on the tiles that have a rough background, and leaves the others as they are.
template <typename Pass>
struct IfRough {
  STILLVOX_HOST_DEVICE auto Visit(const Work& work, int tile, const TileState& state,
                                  int item) const {
    using Result = decltype(Pass{}.Visit(work, tile, state, item));
    return state.has_rough_background() ? Pass{}.Visit(work, tile, state, item) : Result();
  }

  template <typename Total>
  STILLVOX_HOST_DEVICE void Conclude(const Work& work, int tile, const Total& sums,
                                     TileState& state) const {
    if (state.has_rough_background()) Pass{}.Conclude(work, tile, sums, state);
  }
};

// Whether a cell has at least a slice's worth of voxels inside, and all of those are live.
STILLVOX_HOST_DEVICE bool IsFullyLive(const Work& work, int tile, int index, const Cell& cell) {
  if (cell.coverage == 1) return true;
  if (cell.coverage < 0.25F) return false;
  const Point p = PointAt(work.cells, index);
  int inside = 0;
  STILLVOX_UNROLL
  for (int r = 0; r < kCell * kCell; ++r) {
    const uint32_t flags = work.flags[work.QuadIndex(tile, Work::RowOfCell(p, r))];
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) inside += HasFlag(flags, i, kInside);
  }
  return static_cast<float>(inside) == cell.coverage * kCellVoxels;
}

struct MeasureTissue {
  enum { kRoughness, kSquares, kLiveCells, kTissueCells, kSums };

  STILLVOX_HOST_DEVICE Sums<kSums> Visit(const Work& work, int tile, const TileState& /*state*/,
                                         int index) const {
    const Cell cell = work.cell_values[work.CellIndex(tile, index)];
    const float least_level = (cell.coverage < 0.5F ? 3.0F : 2.0F) * cell.peak;
    const bool tissue = cell.level > least_level && IsFullyLive(work, tile, index, cell);
    const double roughness = tissue ? cell.roughness : 0;
    return {{roughness, roughness * roughness, cell.coverage > 0 ? 1.0 : 0.0, tissue ? 1.0 : 0.0}};
  }

  STILLVOX_HOST_DEVICE void Conclude(const Work& /*work*/, int /*tile*/, const Sums<kSums>& sums,
                                     TileState& state) const {
    if (!state.tile.raw && sums.at[kTissueCells] > kLeastTissue * sums.at[kLiveCells])
      state.tissue_roughness = static_cast<float>(sums.WeightedMean(kSquares));
  }
};

struct FindRoughCells {
  enum { kLiveCells, kRippled, kWild, kSums };

  STILLVOX_HOST_DEVICE Sums<kSums> Visit(const Work& work, int tile, const TileState& state,
                                         int index) const {
    const float reference = state.tissue_roughness;
    if (reference == 0) return {};
    const Cell cell = work.cell_values[work.CellIndex(tile, index)];
    const Point p = PointAt(work.cells, index);
    const bool wild = IsRough(cell, reference) &&
                      IsRough(cell, GivenSigma(work, tile, state.tile, p)) &&
                      HasManyTurningPoints(work, tile, p, 1.25F * reference);
    work.wild_cells[work.CellIndex(tile, index)] = wild;
    const bool rippled =
        cell.roughness < kRipple * reference && IsFullyLive(work, tile, index, cell);
    return {{cell.coverage > 0 ? 1.0 : 0.0, rippled ? 1.0 : 0.0, wild ? 1.0 : 0.0}};
  }

  STILLVOX_HOST_DEVICE void Conclude(const Work& /*work*/, int /*tile*/, const Sums<kSums>& sums,
                                     TileState& state) const {
    state.has_ripple = sums.WeightedMean(kRippled) > kLeastBackground;
    state.has_wild_values = sums.WeightedMean(kWild) > kLeastBackground;
  }

  STILLVOX_HOST_DEVICE static bool IsRough(const Cell& cell, float reference) {
    return cell.roughness > Larger(2.5F * reference, 0.7F * cell.level) ||
           cell.roughness > Larger(20 * reference, 0.3F * cell.level);
  }

  STILLVOX_HOST_DEVICE static float GivenSigma(const Work& work, int index, const Tile& tile,
                                               const Point& p) {
    if (tile.sigma_map == nullptr) return tile.sigma;
    return LiveMean(work, index, p, [&](const Point& row) {
      return Unpadded(work.extent, row).Read(tile.sigma_map);
    });
  }

  // The turning point test: two thirds of independent values are local extrema, and few at an edge.
  STILLVOX_HOST_DEVICE static bool HasManyTurningPoints(const Work& work, int tile, const Point& p,
                                                        float least_step) {
    // A cell's voxels are numbered with x fastest.
    const auto value = [&](int voxel) {
      return work.image[work.QuadIndex(tile, Work::RowOfCell(p, voxel / kCell))].at[voxel % kCell];
    };
    int turns = 0;
    int triples = 0;
    STILLVOX_KEEP_LOOP
    for (int voxel = 0; voxel < kCellVoxels; ++voxel) {
      for (int stride = 1; stride < kCellVoxels; stride *= kCell) {
        const int place = voxel / stride % kCell;
        if (place == 0 || place == kCell - 1) continue;
        const float up = value(voxel) - value(voxel - stride);
        const float down = value(voxel) - value(voxel + stride);
        if (!IsPresent(up + down)) continue;
        ++triples;
        turns += Smaller(up, down) > least_step || Larger(up, down) < -least_step;
      }
    }
    return triples >= 16 && 5 * turns > 2 * triples;
  }
};

struct FlagRoughVoxels {
  // Of the live voxels among the 3x3x3 around one, itself included.
  struct Neighbourhood {
    float high = -kLargest;
    float low = kLargest;
    int count = 0;
    int zeros = 0;
    int similar = 0;
  };

  STILLVOX_HOST_DEVICE void Visit(const Work& work, int tile, const TileState& state,
                                  int quad) const {
    const int64_t at = work.QuadIndex(tile, quad);
    const Quad image = work.image[at];
    const Point p = PointAt(work.quads, quad);
    const Point cell = {p.x, p.y / kCell, p.z / kCell};
    const float reference = state.tissue_roughness;
    const float tolerance = kRippleTolerance * reference;
    const bool near_wild = state.has_wild_values && IsNearWildCell(work, tile, cell);
    const float noise_range = (IsWildCell(work, tile, cell) ? 5.0F : 8.0F) * reference;

    Neighbourhood around[kCell];
    STILLVOX_KEEP_LOOP
    for (int r = 0; r < 9; ++r) {
      const Row row = work.RowAround(tile, p, r);
      STILLVOX_UNROLL
      for (int i = 0; i < kCell; ++i) {
        STILLVOX_UNROLL
        for (int dx = 0; dx < 3; ++dx) {
          const float other = row.at[i + dx];
          around[i].high = Larger(around[i].high, other);
          around[i].low = Smaller(around[i].low, other);
          around[i].count += IsPresent(other);
          around[i].zeros += std::fabs(other) <= tolerance;
          around[i].similar +=
              std::fabs(other - image.at[i]) <= 4 * reference + 0.15F * std::fabs(image.at[i]);
        }
      }
    }

    uint32_t flags = work.flags[at];
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) {
      flags &= ~(kSmoothCentre << (8 * i));
      if (!IsPresent(image.at[i])) continue;
      const auto [high, low, count, zeros, similar] = around[i];
      uint32_t own = 0;
      if (!near_wild || high - low <= noise_range + 0.45F * Larger(high, -low))
        own |= kSmoothCentre;
      if (state.has_wild_values && 5 * (similar - 1) < count - 1) own |= kIsolated;
      if (state.has_ripple && high - low <= 2 * tolerance) own |= kFlatCentre;
      if (state.has_ripple && std::fabs(image.at[i]) <= tolerance && zeros >= 3)
        own |= kClusteredZero;
      flags |= own << (8 * i);
    }
    work.flags[at] = flags;
  }

  STILLVOX_HOST_DEVICE static bool IsWildCell(const Work& work, int tile, const Point& p) {
    return Contains(work.cells, p.x, p.y, p.z) &&
           work.wild_cells[work.CellIndex(tile, Offset(work.cells, p.x, p.y, p.z))];
  }

  STILLVOX_HOST_DEVICE static bool IsNearWildCell(const Work& work, int tile, const Point& p) {
    STILLVOX_KEEP_LOOP
    for (int i = 0; i < 27; ++i) {
      if (IsWildCell(work, tile, {p.x + i % 3 - 1, p.y + i / 3 % 3 - 1, p.z + i / 9 - 1}))
        return true;
    }
    return false;
  }
};

}  // namespace stillvox::kernels::adaptive

#endif  // STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_ROUGH_BACKGROUND_PASSES_H_
