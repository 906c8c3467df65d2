// From the live voxels to the cell network's features: cells.py and NoiseEstimator.features.
#ifndef STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_CELL_PASSES_H_
#define STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_CELL_PASSES_H_

#include <cmath>
#include <cstdint>

#include "server/models/adaptive_unet/kernels/work.h"

namespace stillvox::kernels::adaptive {

inline constexpr float kLargestCellFeature = 5;

// Each voxel's mean step to the live ones around it, itself included, and 0 if it is not live.
// step(i, neighbour) gives one step of the quad's voxel i. Unlike a value less a mean, this is
// exactly 0 in a constant image.
template <typename Step>
STILLVOX_HOST_DEVICE Quad MeanSteps(const Work& work, int tile, int quad, const Quad& image,
                                    const Step& step) {
  Quad sums = {};
  if (!IsAnyPresent(image)) return sums;
  const Point p = PointAt(work.quads, quad);
  int counts[Row::kLength] = {};
  STILLVOX_UNROLL
  for (int r = 0; r < 9; ++r) {
    const Row row = work.RowAround(tile, p, r);
    STILLVOX_UNROLL
    for (int i = 0; i < Row::kLength; ++i) counts[i] += IsPresent(row.at[i]);
    STILLVOX_UNROLL
    for (int dx = 0; dx < 3; ++dx) {
      STILLVOX_UNROLL
      for (int i = 0; i < kCell; ++i) {
        const float size = step(i, row.at[i + dx]);
        sums.at[i] += IsPresent(row.at[i + dx]) ? size : 0;
      }
    }
  }
  STILLVOX_UNROLL
  for (int i = 0; i < kCell; ++i) {
    const auto count = static_cast<float>(counts[i] + counts[i + 1] + counts[i + 2]);
    sums.at[i] = IsPresent(image.at[i]) ? sums.at[i] / count : 0;
  }
  return sums;
}

struct WriteDetail {
  STILLVOX_HOST_DEVICE void Visit(const Work& work, int tile, const TileState& /*state*/,
                                  int quad) const {
    const Quad image = work.image[work.QuadIndex(tile, quad)];
    work.detail[work.QuadIndex(tile, quad)] = MeanSteps(
        work, tile, quad, image, [&](int i, float neighbour) { return image.at[i] - neighbour; });
  }
};

// The mean over a cell's live voxels of what read(quad's position) gives. It is 0 if there are
// none.
template <typename Read>
STILLVOX_HOST_DEVICE float LiveMean(const Work& work, int tile, const Point& cell,
                                    const Read& read) {
  float sum = 0;
  int count = 0;
  STILLVOX_UNROLL
  for (int r = 0; r < kCell * kCell; ++r) {
    const Point p = Work::RowOfCell(cell, r);
    const Quad image = work.image[work.QuadIndex(tile, p)];
    const Quad values = read(p);
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) {
      sum += IsPresent(image.at[i]) ? values.at[i] / kCellVoxels : 0;
      count += IsPresent(image.at[i]);
    }
  }
  return count > 0 ? sum * (kCellVoxels / static_cast<float>(count)) : 0;
}

// Fills in a Cell, and writes the features that tell how the energy is shared among the filters.
template <typename T>
struct MeasureCell {
  enum { kWeights, kLogEnergy, kSums };

  STILLVOX_HOST_DEVICE Sums<kSums> Visit(const Work& work, int tile, const TileState& /*state*/,
                                         int index) const {
    const Point p = PointAt(work.cells, index);
    Cell cell = Statistics(work, tile, p);
    float shares[kFilters] = {};
    if (cell.coverage > 0) AddEnergies(work, tile, p, shares);
    STILLVOX_UNROLL
    for (const float energy : shares) cell.mean_energy += energy * (1.0F / kFilters);
    if (cell.mean_energy > kTiny) {
      float mean_share = 0;
      STILLVOX_UNROLL
      for (float& share : shares) {
        share = std::log(share / cell.mean_energy + 0.003F);
        mean_share += share;
      }
      mean_share /= kFilters;
      STILLVOX_UNROLL
      for (float& share : shares)
        share = Clamp(share - mean_share, -kLargestCellFeature, kLargestCellFeature);
      StoreAs<T>(shares, work.inputs.features, work.ChannelsOf(tile, p));
      cell.log_energy = std::log(cell.mean_energy) + mean_share;
      cell.usable = cell.coverage;
    }
    work.cell_values[work.CellIndex(tile, index)] = cell;
    return {{cell.usable, double{cell.usable} * cell.log_energy}};
  }

  STILLVOX_HOST_DEVICE void Conclude(const Work& /*work*/, int /*tile*/, const Sums<kSums>& sums,
                                     TileState& state) const {
    state.reference = static_cast<float>(sums.WeightedMean(kLogEnergy));
  }

  STILLVOX_HOST_DEVICE static Cell Statistics(const Work& work, int tile, const Point& p) {
    Cell cell = {};
    float mean = 0;
    int count = 0;
    STILLVOX_UNROLL
    for (int r = 0; r < kCell * kCell; ++r) {
      const int64_t at = work.QuadIndex(tile, Work::RowOfCell(p, r));
      const Quad image = work.image[at];
      const Quad detail = work.detail[at];
      STILLVOX_UNROLL
      for (int i = 0; i < kCell; ++i) {
        const float part = IsPresent(image.at[i]) ? image.at[i] / kCellVoxels : 0;
        count += IsPresent(image.at[i]);
        mean += part;
        cell.level += std::fabs(part);
        cell.roughness += std::fabs(detail.at[i]) / kCellVoxels;
        cell.peak = Larger(cell.peak, std::fabs(detail.at[i]));
      }
    }
    if (count == 0) return cell;
    cell.coverage = static_cast<float>(count) / kCellVoxels;
    cell.level /= cell.coverage;
    cell.roughness /= cell.coverage;
    cell.polarity = mean / cell.coverage / Larger(cell.level, kTiny);
    return cell;
  }

  // Each filter's mean absolute response over the cell's 2x2x2 windows of 4x4x4 voxels. The two
  // windows along x share their rows and their weights.
  STILLVOX_HOST_DEVICE static void AddEnergies(const Work& work, int tile, const Point& p,
                                               float (&energies)[kFilters]) {
    const Quad* detail = work.detail + work.QuadIndex(tile, 0);
    STILLVOX_KEEP_LOOP
    for (int pair = 0; pair < 4; ++pair) {
      const int y = p.y * kCell + 2 * (pair % 2) - 1;
      const int z = p.z * kCell + 2 * (pair / 2) - 1;
      float left[kFilters] = {};
      float right[kFilters] = {};
      STILLVOX_KEEP_LOOP
      for (int r = 0; r < kCell * kCell; ++r) {
        const Row row(detail, work.padded, {p.x, y + r % kCell, z + r / kCell}, 0);
        STILLVOX_UNROLL
        for (int dx = 0; dx < kCell; ++dx) {
          const Vector<float, kFilters> weights = work.filters[r * kCell + dx];
          STILLVOX_UNROLL_ON_CUDA
          for (int f = 0; f < kFilters; ++f) {
            left[f] += weights.at[f] * (row.at[dx] / 8);
            right[f] += weights.at[f] * (row.at[dx + 2] / 8);
          }
        }
      }
      STILLVOX_UNROLL_ON_CUDA
      for (int f = 0; f < kFilters; ++f) energies[f] += std::fabs(left[f]) + std::fabs(right[f]);
    }
  }
};

// For each padded cell: the other features, or zeros for all of them.
template <typename T>
struct WriteCellFeatures {
  STILLVOX_HOST_DEVICE void Visit(const Work& work, int tile, const TileState& state,
                                  int index) const {
    const Point p = PointAt(work.padded_cells, index);
    const int64_t first = work.ChannelsOf(tile, p);
    Cell cell = {};
    if (Contains(work.cells, p.x, p.y, p.z)) {
      cell = work.cell_values[work.CellIndex(tile, Offset(work.cells, p.x, p.y, p.z))];
    }
    if (cell.usable == 0) {
      const float zeros[kCellChannels] = {};
      StoreAs<T>(zeros, work.inputs.features, first);
      return;
    }
    const float least = 0.01F * cell.mean_energy;
    const float level = std::log(cell.level + least);
    const float roughness = std::log(cell.roughness + least);
    const float peak = std::log(cell.peak + least);
    float features[kCellChannels - kFilters] = {(cell.log_energy - state.reference) / 2,
                                                (level - cell.log_energy) / 2,
                                                (level - state.reference) / 2,
                                                roughness - cell.log_energy,
                                                peak - roughness,
                                                std::fabs(cell.polarity),
                                                cell.usable,
                                                1};
    STILLVOX_UNROLL
    for (float& feature : features)
      feature = Clamp(feature, -kLargestCellFeature, kLargestCellFeature);
    StoreAs<T>(features, work.inputs.features, first + kFilters);
  }
};

}  // namespace stillvox::kernels::adaptive

#endif  // STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_CELL_PASSES_H_
