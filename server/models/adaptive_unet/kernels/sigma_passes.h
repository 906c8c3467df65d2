// From the cell network's answers to each voxel's sigma, and the tile's scale and conditions:
// NoiseEstimator.forward and the first half of `prepare`.
#ifndef STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_SIGMA_PASSES_H_
#define STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_SIGMA_PASSES_H_

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "server/models/adaptive_unet/kernels/background_passes.h"
#include "server/models/adaptive_unet/kernels/cell_passes.h"
#include "server/models/adaptive_unet/kernels/work.h"

namespace stillvox::kernels::adaptive {

// Relative to a tile's scale: the least sigma that the UNet is told of.
inline constexpr float kLeastSigma = 1e-4F;
// Of the tile's mean vote, which decides only where no cell nearby has confidence.
inline constexpr double kPriorWeight = 0.01;

// Where each of the UNet's conditions starts.
enum ConditionIndex {
  kLevelCondition,
  kNoiseModelConditions,
  kTrustCondition = kNoiseModelConditions + kCellConditions,
  kCorrelationConditions,
  kExcessCondition = kCorrelationConditions + kCorrelations,
};
static_assert(kExcessCondition + 1 == kConditions);

STILLVOX_HOST_DEVICE float RelativeSigma(float sigma, float gain) {
  return Clamp(sigma * std::fabs(gain), kLeastSigma, 1 / kLeastSigma);
}

// A cell votes for its own log sigma, with a weight that grows with its confidence.
template <typename T>
struct Vote {
  enum {
    kWeights,
    kVotes,
    kLogGFactor,
    kFirstCorrelation,
    kSums = kFirstCorrelation + kCorrelations
  };

  STILLVOX_HOST_DEVICE Sums<kSums> Visit(const Work& work, int tile, const TileState& state,
                                         int index) const {
    const Point p = PointAt(work.cells, index);
    const Cell cell = work.cell_values[work.CellIndex(tile, index)];
    const auto answers = LoadAs<T, 16>(work.answers, work.ChannelsOf(tile, p));
    const float vote = cell.log_energy - state.reference + answers.at[0];
    const float weight = std::exp(6 * std::tanh(answers.at[1] / 3)) * cell.usable;
    work.votes[0][work.CellIndex(tile, index)] = {weight * vote, weight};

    Sums<kSums> sums = {{weight, weight * vote}};
    if (state.tile.g_factor != nullptr) {
      const float g_factor = LiveMean(work, tile, p, [&](const Point& row) {
        return Unpadded(work.extent, row).Read(state.tile.g_factor);
      });
      sums.at[kLogGFactor] = weight * std::log(Clamp(g_factor, kTiny, FLT_MAX));
    }
    STILLVOX_UNROLL
    for (int i = 0; i < kCorrelations; ++i)
      sums.at[kFirstCorrelation + i] = weight * answers.at[2 + i];
    return sums;
  }

  STILLVOX_HOST_DEVICE void Conclude(const Work& work, int tile, const Sums<kSums>& sums,
                                     TileState& state) const {
    const double share = kPriorWeight / Count(work.cells);
    state.prior = {static_cast<float>(share * sums.at[kVotes]),
                   static_cast<float>(share * sums.at[kWeights])};
    const double level =
        std::exp(state.reference + sums.WeightedMean(kVotes) - sums.WeightedMean(kLogGFactor));
    state.g_level =
        sums.at[kWeights] == 0 ? 0 : static_cast<float>(Clamp<double>(level, 0, FLT_MAX));
    float* conditions = work.inputs.conditions + tile * kConditions + kCorrelationConditions;
    STILLVOX_UNROLL
    for (int i = 0; i < kCorrelations; ++i) {
      const auto correlation = static_cast<float>(sums.WeightedMean(kFirstCorrelation + i));
      conditions[i] = state.tile.white_noise ? 0 : 2 * Clamp(correlation, -1.0F, 1.0F);
    }
  }
};

// Two box means in a row along one axis, where 0 is x. The last axis ends in each cell's sigma.
template <int kAxis>
struct SmoothVotes {
  STILLVOX_HOST_DEVICE void Visit(const Work& work, int tile, const TileState& state,
                                  int index) const {
    const TileExtent& cells = work.cells;
    const int length = kAxis == 0 ? cells.x : kAxis == 1 ? cells.y : cells.z;
    const int stride = kAxis == 0 ? 1 : kAxis == 1 ? cells.x : cells.x * cells.y;
    const int own = index / stride % length;
    const int radius = work.smoothing / 2;
    const int64_t at = work.CellIndex(tile, index);
    Pair sum = {};
    const int last = Clamp(own + 2 * radius, 0, length - 1);
    for (int other = Clamp(own - 2 * radius, 0, length - 1); other <= last; ++other) {
      // The cells within the radius of both.
      const int begin = Clamp((own > other ? own : other) - radius, 0, length - 1);
      const int end = Clamp((own < other ? own : other) + radius, 0, length - 1) + 1;
      const Pair vote = work.votes[kAxis % 2][at + (other - own) * stride];
      sum.first += static_cast<float>(end - begin) * vote.first;
      sum.second += static_cast<float>(end - begin) * vote.second;
    }
    const auto boxes = static_cast<float>(work.smoothing * work.smoothing);
    sum = {sum.first / boxes, sum.second / boxes};
    if constexpr (kAxis < 2) {
      work.votes[1 - kAxis][at] = sum;
    } else {
      const float total = sum.second + state.prior.second;
      const float vote = (sum.first + state.prior.first) / total;
      work.cell_sigma[at] =
          total == 0 ? 0 : Clamp(std::exp(state.reference + vote), 0.0F, kLargest);
    }
  }
};

struct WriteSigma {
  STILLVOX_HOST_DEVICE void Visit(const Work& work, int index, const TileState& state,
                                  int quad) const {
    const Tile& tile = state.tile;
    const Point p = PointAt(work.quads, quad);
    const Unpadded part(work.extent, p);
    const uint32_t flags = work.flags[work.QuadIndex(index, quad)];
    Quad sigma = {{tile.sigma, tile.sigma, tile.sigma, tile.sigma}};
    const bool estimates = tile.sigma_map == nullptr && !(tile.sigma > 0);
    if (tile.sigma_map != nullptr) {
      sigma = part.Read(tile.sigma_map);
    } else if (estimates && tile.g_factor != nullptr) {
      sigma = part.Read(tile.g_factor);
      STILLVOX_UNROLL
      for (float& value : sigma.at) value *= state.g_level;
    } else if (estimates) {
      sigma = tile::Upsample(work.cell_sigma + work.CellIndex(index, 0), work.cells, p);
    }
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) {
      sigma.at[i] =
          HasFlag(flags, i, kInside) ? Clamp(sigma.at[i] * tile.sigma_scale, 0.0F, kLargest) : 0;
    }
    work.sigma[work.QuadIndex(index, quad)] = sigma;
    if (tile.applied_sigma != nullptr) part.Write(sigma, tile.applied_sigma);
  }
};

// Takes geometric means, which no outlier moves, mostly over the cells that hold tissue.
struct FindScale {
  enum { kWeights, kLogScale, kLogSigma, kLogEstimate, kPolarity, kSigma, kSums };

  STILLVOX_HOST_DEVICE Sums<kSums> Visit(const Work& work, int tile, const TileState& /*state*/,
                                         int index) const {
    const Cell cell = work.cell_values[work.CellIndex(tile, index)];
    if (cell.coverage == 0) return {};
    const float mean = LiveMean(work, tile, PointAt(work.cells, index), [&](const Point& row) {
      return work.sigma[work.QuadIndex(tile, row)];
    });
    const float sigma = Larger(mean, kTiny);
    const float darkness =
        Smaller(8 * Larger(sigma, cell.roughness) / Larger(cell.level, kTiny), 1e3F);
    const float square = darkness * darkness;
    const float weight = cell.coverage * (1 / (1 + square * square) + 1e-3F);
    work.tissue_weights[work.CellIndex(tile, index)] = weight;
    const float estimate = Larger(work.cell_sigma[work.CellIndex(tile, index)], kTiny);
    return {{weight, double{weight} * std::log(std::hypot(cell.level, sigma)),
             double{weight} * std::log(sigma), double{weight} * std::log(estimate),
             weight * cell.polarity, double{mean} * cell.coverage * kCellVoxels}};
  }

  STILLVOX_HOST_DEVICE void Conclude(const Work& work, int tile, const Sums<kSums>& sums,
                                     TileState& state) const {
    const auto gain = static_cast<float>(std::exp(-sums.WeightedMean(kLogScale)));
    // A tile and its negative are the same problem.
    const bool negates =
        state.coils == Tile::kGaussian ? sums.WeightedMean(kPolarity) < -0.5 : state.negated;
    state.gain = negates ? -gain : gain;
    state.typical = RelativeSigma(static_cast<float>(std::exp(sums.WeightedMean(kLogSigma))), gain);

    float* conditions = work.inputs.conditions + tile * kConditions;
    conditions[kLevelCondition] = std::log(state.typical) / 2 + 1;
    FindLive::WriteNoiseModel(state.coils, conditions + kNoiseModelConditions);
    conditions[kTrustCondition] = 0;
    // If sigma is less than the noise that the tile shows, the rest is to be kept.
    const double excess = sums.WeightedMean(kLogEstimate) - sums.WeightedMean(kLogSigma);
    conditions[kExcessCondition] =
        state.tile.white_noise ? 0 : static_cast<float>(4 * Clamp(excess, 0.0, 1.0));
    TileSummary& summary = work.summaries[tile];
    summary.mean_sigma = summary.live_voxels > 0 ? sums.at[kSigma] / summary.live_voxels : 0;
  }
};

}  // namespace stillvox::kernels::adaptive

#endif  // STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_SIGMA_PASSES_H_
