// Which voxels of a tile carry noise, and whether they are magnitudes: background.py.
#ifndef STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_BACKGROUND_PASSES_H_
#define STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_BACKGROUND_PASSES_H_

#include <cmath>
#include <cstdint>

#include "server/models/adaptive_unet/kernels/work.h"

namespace stillvox::kernels::adaptive {

// The bits of a voxel's flags.
inline constexpr uint32_t kInside = 1;
// All that is inside around it has its value.
inline constexpr uint32_t kFlatCentre = 2;
// It is zero, and so are two more around it.
inline constexpr uint32_t kClusteredZero = 4;
// Beside the range of the values around it.
inline constexpr uint32_t kClearlyNegative = 8;
inline constexpr uint32_t kNearZero = 16;
inline constexpr uint32_t kClearlyPositive = 32;
// The values around it are not wild. Only rough_background_passes.h takes this away, or gives the
// next: few of the values around it are like its own.
inline constexpr uint32_t kSmoothCentre = 64;
inline constexpr uint32_t kIsolated = 128;

STILLVOX_HOST_DEVICE bool HasFlag(uint32_t flags, int voxel, uint32_t flag) {
  return (flags >> (8 * voxel) & flag) != 0;
}

// A quad of the tile's own arrays.
struct SourceQuad {
  STILLVOX_HOST_DEVICE SourceQuad(const Work& work, const Tile& tile, int quad) {
    const Unpadded part(work.extent, PointAt(work.quads, quad));
    constexpr Quad kOnes = {{1, 1, 1, 1}};
    real = part.Read(tile.image);
    imag = work.complex ? part.Read(tile.image + Count(work.extent)) : Quad{};
    const Quad sigma = tile.sigma_map != nullptr ? part.Read(tile.sigma_map) : kOnes;
    const Quad g_factor = tile.g_factor != nullptr ? part.Read(tile.g_factor) : kOnes;
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) {
      inside[i] = part.Has(i) && (tile.mask == nullptr || tile.mask[part.offset() + i] != 0) &&
                  std::isfinite(real.at[i]) && std::isfinite(imag.at[i]) && sigma.at[i] > 0 &&
                  g_factor.at[i] > 0;
    }
  }

  Quad real;
  Quad imag;
  bool inside[kCell];
};

struct FindImaginary {
  STILLVOX_HOST_DEVICE Sums<1> Visit(const Work& work, int /*tile*/, const TileState& state,
                                     int quad) const {
    const SourceQuad source(work, state.tile, quad);
    int count = 0;
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) count += source.inside[i] && source.imag.at[i] != 0;
    return {{static_cast<double>(count)}};
  }

  STILLVOX_HOST_DEVICE void Conclude(const Work& /*work*/, int /*tile*/, const Sums<1>& sums,
                                     TileState& state) const {
    state.complex = sums.at[0] > 0;
  }
};

struct LoadImage {
  STILLVOX_HOST_DEVICE void Visit(const Work& work, int tile, const TileState& state,
                                  int quad) const {
    const SourceQuad source(work, state.tile, quad);
    Quad image;
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) {
      const float value =
          state.complex ? std::hypot(source.real.at[i], source.imag.at[i]) : source.real.at[i];
      image.at[i] = source.inside[i] ? Clamp(value, -kLargest, kLargest) : kAbsent;
    }
    work.image[work.QuadIndex(tile, quad)] = image;
  }
};

struct FlagVoxels {
  STILLVOX_HOST_DEVICE void Visit(const Work& work, int tile, const TileState& /*state*/,
                                  int quad) const {
    const Quad image = work.image[work.QuadIndex(tile, quad)];
    work.flags[work.QuadIndex(tile, quad)] =
        IsAnyPresent(image) ? FlagsOf(work, tile, quad, image) : 0;
  }

  STILLVOX_HOST_DEVICE static uint32_t FlagsOf(const Work& work, int tile, int quad,
                                               const Quad& image) {
    const Point p = PointAt(work.quads, quad);
    float highs[Row::kLength];
    float lows[Row::kLength];
    int zeros[Row::kLength] = {};
    STILLVOX_UNROLL
    for (int i = 0; i < Row::kLength; ++i) {
      highs[i] = -kLargest;
      lows[i] = kLargest;
    }
    STILLVOX_UNROLL
    for (int r = 0; r < 9; ++r) {
      const Row row = work.RowAround(tile, p, r);
      STILLVOX_UNROLL
      for (int i = 0; i < Row::kLength; ++i) {
        highs[i] = Larger(highs[i], row.at[i]);
        lows[i] = Smaller(lows[i], row.at[i]);
        zeros[i] += row.at[i] == 0;
      }
    }
    uint32_t flags = 0;
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) {
      const float value = image.at[i];
      if (!IsPresent(value)) continue;
      const float high = Larger(Larger(highs[i], highs[i + 1]), highs[i + 2]);
      const float low = Smaller(Smaller(lows[i], lows[i + 1]), lows[i + 2]);
      const float margin = (high - low) / 8;
      uint32_t own = kInside | kSmoothCentre;
      if (high == low) own |= kFlatCentre;
      if (value == 0 && zeros[i] + zeros[i + 1] + zeros[i + 2] >= 3) own |= kClusteredZero;
      if (value < -margin) own |= kClearlyNegative;
      if (value > margin) own |= kClearlyPositive;
      if (std::fabs(value) <= margin) own |= kNearZero;
      flags |= own << (8 * i);
    }
    return flags;
  }
};

// Takes the background out of the workspace's image, and decides the noise model.
struct FindLive {
  enum { kLive, kNegatives, kNearZeros, kPositives, kSums };

  STILLVOX_HOST_DEVICE Sums<kSums> Visit(const Work& work, int tile, const TileState& state,
                                         int quad) const {
    const int64_t at = work.QuadIndex(tile, quad);
    const uint32_t flags = work.flags[at];
    if (flags == 0) return {};
    const uint32_t around = FlagsAround(work, tile, PointAt(work.quads, quad));
    int live = 0;
    int negatives = 0;
    int near_zeros = 0;
    int positives = 0;
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) {
      if (!HasFlag(flags, i, kInside)) continue;
      if (!state.tile.raw &&
          (HasFlag(around, i, kFlatCentre) || !HasFlag(around, i, kSmoothCentre) ||
           HasFlag(flags, i, kClusteredZero | kIsolated))) {
        work.image[at].at[i] = kAbsent;
        continue;
      }
      ++live;
      negatives += HasFlag(flags, i, kClearlyNegative);
      near_zeros += HasFlag(flags, i, kNearZero);
      positives += HasFlag(flags, i, kClearlyPositive);
    }
    return {{static_cast<double>(live), static_cast<double>(negatives),
             static_cast<double>(near_zeros), static_cast<double>(positives)}};
  }

  STILLVOX_HOST_DEVICE void Conclude(const Work& work, int tile, const Sums<kSums>& sums,
                                     TileState& state) const {
    const bool has_negatives = AreMany(sums.at[kNegatives], sums.at[kNearZeros]);
    const bool has_positives = AreMany(sums.at[kPositives], sums.at[kNearZeros]);
    int coils = state.tile.coils;
    if (coils == Tile::kUndecided) {
      coils = has_negatives && has_positives ? Tile::kGaussian : 1;
      state.negated = has_negatives && !has_positives;
    }
    state.coils = state.complex ? 1 : coils;
    WriteNoiseModel(state.coils, work.inputs.conditions + tile * kCellConditions);
    work.summaries[tile] = {0, static_cast<int32_t>(sums.at[kLive]), !state.complex && coils > 0};
  }

  // Resampling leaves a few voxels of a magnitude on the wrong side of zero.
  STILLVOX_HOST_DEVICE static bool AreMany(double count, double near_zeros) {
    return count >= 4 && 50 * count > near_zeros;
  }

  // As two conditions.
  STILLVOX_HOST_DEVICE static void WriteNoiseModel(int coils, float* conditions) {
    conditions[0] = coils > 0 ? 1 : 0;
    conditions[1] = coils > 1 ? std::log(static_cast<float>(coils)) / 2 : 0;
  }

  // For each voxel of a quad, the union of the flags of the 3x3x3 around it.
  STILLVOX_HOST_DEVICE static uint32_t FlagsAround(const Work& work, int tile, const Point& p) {
    const int left = p.x > 0 ? 1 : 0;
    const int right = p.x + 1 < work.quads.x ? 1 : 0;
    uint32_t before = 0;
    uint32_t middle = 0;
    uint32_t after = 0;
    STILLVOX_UNROLL
    for (int r = 0; r < 9; ++r) {
      // A row that is taken twice adds nothing to a union.
      const int y = Clamp(p.y + r % 3 - 1, 0, work.quads.y - 1);
      const int z = Clamp(p.z + r / 3 - 1, 0, work.quads.z - 1);
      const uint32_t* flags = work.flags + work.QuadIndex(tile, Point{p.x, y, z});
      before |= flags[-left];
      middle |= flags[0];
      after |= flags[right];
    }
    return middle | middle << 8 | middle >> 8 | (left != 0 ? before >> 24 : 0) |
           (right != 0 ? after << 24 : 0);
  }
};

}  // namespace stillvox::kernels::adaptive

#endif  // STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_BACKGROUND_PASSES_H_
