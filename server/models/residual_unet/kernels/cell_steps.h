// The estimator's arithmetic on cells, for the CPU and CUDA alike.
#ifndef STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_CELL_STEPS_H_
#define STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_CELL_STEPS_H_

#include <algorithm>
#include <cmath>

#include "server/models/residual_unet/kernels/voxel_steps.h"
#include "server/models/residual_unet/kernels/work.h"

#ifdef __CUDACC__
#define STILLVOX_VECTORISE STILLVOX_UNROLL
#else
#define STILLVOX_VECTORISE _Pragma("omp simd")
#endif

namespace stillvox::kernels::tile {

// Keeps the logarithms finite, and so is the least sigma that can be read.
inline constexpr float kFloor = 1e-4F;

// Over a cell: the sum of its scaled voxels, and how many are live.
struct CellSums {
  float voxels;
  float live;
};

// Writes a cell's log energies under `kCount` filters of one block, from `first` on. The filters
// have a stride of 2, so each has 2x2x2 responses in a cell, from the 6x6x6 voxels around it.
template <int kCount>
STILLVOX_HOST_DEVICE CellSums FilterCell(const Work& work, int tile, float scale, const Point& cell,
                                         int first, float* energies) {
  const auto* filters = static_cast<const float*>(__builtin_assume_aligned(
      work.weights + work.layout.filters(first / kFilterBlock) + first % kFilterBlock, 16));
  float responses[8][kCount] = {};
  CellSums sums = {};
  for (int dz = 0; dz < 4; ++dz) {
    float planes[2][Row::kLength][Row::kLength];
    STILLVOX_UNROLL
    for (int r = 0; r < 2 * Row::kLength; ++r) {
      const int plane = r / Row::kLength;
      const int y = r % Row::kLength;
      const Row row(work.image + work.QuadIndex(tile, 0), work.padded,
                    {cell.x, cell.y * kCell + y - 1, cell.z * kCell + 2 * plane + dz - 1}, kDead);
      STILLVOX_UNROLL
      for (int x = 0; x < Row::kLength; ++x) planes[plane][y][x] = row.at[x] * scale;
      if (dz < 1 || dz > 2 || y < 1 || y > kCell) continue;
      STILLVOX_UNROLL
      for (int x = 1; x <= kCell; ++x) {
        sums.voxels += planes[plane][y][x];
        sums.live += IsLive(row.at[x]) ? 1 : 0;
      }
    }
    STILLVOX_UNROLL
    for (int tap = 0; tap < 16; ++tap) {
      const float* weights = filters + (dz * 16 + tap) * kFilterBlock;
      STILLVOX_UNROLL
      for (int r = 0; r < 8; ++r) {
        const float voxel = planes[r / 4][r / 2 % 2 * 2 + tap / 4][r % 2 * 2 + tap % 4];
        STILLVOX_VECTORISE
        for (int f = 0; f < kCount; ++f) responses[r][f] += weights[f] * voxel;
      }
    }
  }
  STILLVOX_UNROLL
  for (int f = 0; f < kCount; ++f) {
    float energy = 0;
    STILLVOX_UNROLL
    for (const auto& response : responses) energy += std::abs(response[f]);
    energies[first + f] = std::log(energy / 8 + kFloor);
  }
  return sums;
}

// Writes `kCount` channels of a cell's first hidden layer, from `first` on, given its filters' log
// energies and its sums. Returns its typical log energy and its coverage.
template <int kCount>
STILLVOX_HOST_DEVICE Pair MixCell(const Work& work, const float* energies, const CellSums& sums,
                                  bool rician, int first, float (&hidden)[kCount]) {
  constexpr float kVoxels = kCell * kCell * kCell;
  const int filters = work.layout.shape.filters;
  float typical = 0;
  for (int f = 0; f < filters; ++f) typical += energies[f];
  typical /= static_cast<float>(filters);

  STILLVOX_UNROLL
  for (float& value : hidden) value = 0;
  const float* next = work.weights + work.layout.mix() + first;
  const auto add = [&](float input) {
    const auto* row = static_cast<const float*>(__builtin_assume_aligned(next, 16));
    STILLVOX_VECTORISE
    for (int c = 0; c < kCount; ++c) hidden[c] += row[c] * input;
    next += work.layout.width();
  };
  for (int f = 0; f < filters; ++f) add(energies[f] - typical);
  add((std::log(std::abs(sums.voxels / kVoxels) + kFloor) - typical) / 4);
  add(sums.live / kVoxels);
  add(rician ? 1 : 0);
  add(1);
  return {typical, sums.live / kVoxels};
}

STILLVOX_HOST_DEVICE float Rectify(float value) { return value < 0 ? 0 : value; }

// From MixCell's pair and the head's two sums to trust times log sigma, and trust.
STILLVOX_HOST_DEVICE Pair Vote(const Work& work, const Pair& cell, const Pair& head) {
  const float* bias = work.weights + work.layout.head_bias();
  const float trust = std::exp(6 * std::tanh(head.second + bias[1])) * (cell.second + 1e-6F);
  return {trust * (cell.first + head.first + bias[0]), trust};
}

// Smooths a cell's vote along x, y or z; the last also gives its sigma. Two boxes, each cut to the
// grid, weigh a neighbour by the number of cells that are within reach of both it and this one.
STILLVOX_HOST_DEVICE void SmoothCell(const Work& work, int tile, int cell, int axis) {
  const TileExtent& cells = work.cells;
  const int stride = axis == 0 ? 1 : axis == 1 ? cells.x : cells.x * cells.y;
  const int length = axis == 0 ? cells.x : axis == 1 ? cells.y : cells.z;
  const int own = cell / stride % length;
  const int reach = work.layout.shape.smoothing / 2;
  const int low = std::max(own - reach, 0);
  const int high = std::min(own + reach, length - 1);
  const int64_t index = work.CellIndex(tile, cell);
  const Pair* source = (axis == 1 ? work.votes[1] : work.votes[0]) + index;
  Pair sum = {};
  for (int other = std::max(low - reach, 0); other <= std::min(high + reach, length - 1); ++other) {
    const auto weight =
        static_cast<float>(std::min(other + reach, high) - std::max(other - reach, low) + 1);
    const Pair vote = source[(other - own) * stride];
    sum.first += weight * vote.first;
    sum.second += weight * vote.second;
  }
  if (axis == 2) {
    work.cell_sigma[index] = std::exp(sum.first / sum.second);
  } else {
    (axis == 0 ? work.votes[1] : work.votes[0])[index] = sum;
  }
}

}  // namespace stillvox::kernels::tile

#endif  // STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_CELL_STEPS_H_
