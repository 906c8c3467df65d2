// A complex tile's smooth phase, and its features relative to that: phase_reference.py and
// `_read_phase`. All passes but FindTrust visit the padded tile's voxels, and axis 0 is x.
#ifndef STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_PHASE_PASSES_H_
#define STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_PHASE_PASSES_H_

#include <cmath>
#include <cstdint>

#include "server/models/adaptive_unet/kernels/feature_passes.h"
#include "server/models/adaptive_unet/kernels/work.h"

namespace stillvox::kernels::adaptive {

// The phase step between neighbours is a mean over a square of this side, across their axis.
inline constexpr int kSquare = 7;
// A mean step shorter than this is mostly noise, and the neighbour then counts for less.
inline constexpr float kWeakStep = 0.02F;
// The share of its phasors' length that smoothing leaves a tile whose phase is not trusted, and one
// whose phase is.
inline constexpr double kIncoherent = 0.35;
inline constexpr double kCoherent = 0.65;

STILLVOX_HOST_DEVICE Complex operator+(Complex a, Complex b) {
  return {a.real + b.real, a.imag + b.imag};
}
STILLVOX_HOST_DEVICE Complex operator*(Complex a, float b) { return {a.real * b, a.imag * b}; }
STILLVOX_HOST_DEVICE Complex operator*(Complex a, Complex b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}
STILLVOX_HOST_DEVICE Complex Conjugate(Complex a) { return {a.real, -a.imag}; }
STILLVOX_HOST_DEVICE float Length(Complex a) { return std::hypot(a.real, a.imag); }

STILLVOX_HOST_DEVICE Complex UnitPhasor(Complex a) {
  const float size = Length(a);
  return size <= kTiny ? Complex{1, 0} : Complex{a.real / size, a.imag / size};
}

STILLVOX_HOST_DEVICE int64_t VoxelIndex(const Work& work, int tile, int voxel) {
  return int64_t{tile} * Count(work.padded) + voxel;
}

STILLVOX_HOST_DEVICE float VoxelOf(const Quad* array, int64_t index) {
  return reinterpret_cast<const float*>(array)[index];
}

// A voxel's place along one axis.
template <int kAxis>
struct Line {
  STILLVOX_HOST_DEVICE Line(const TileExtent& extent, int voxel)
      : length(kAxis == 0   ? extent.x
               : kAxis == 1 ? extent.y
                            : extent.z),
        stride(kAxis == 0   ? 1
               : kAxis == 1 ? extent.x
                            : extent.x * extent.y),
        own(voxel / stride % length) {}

  STILLVOX_HOST_DEVICE bool Has(int step) const { return own + step >= 0 && own + step < length; }

  int length;
  int stride;
  int own;
};

// Of a live voxel.
struct Polar {
  STILLVOX_HOST_DEVICE Polar(const Work& work, int tile, const TileState& state, int voxel) {
    const Point p = PointAt(work.padded, voxel);
    const float* source = state.tile.image + Offset(work.extent, p.x, p.y, p.z);
    const int64_t at = VoxelIndex(work, tile, voxel);
    direction = UnitPhasor({source[0], source[Count(work.extent)]});
    sigmas =
        Scaled(VoxelOf(work.image, at), state) / RelativeSigma(VoxelOf(work.sigma, at), state.gain);
    strength = sigmas / std::sqrt(sigmas * sigmas + 4);
  }

  Complex direction;
  // Its magnitude over its sigma.
  float sigmas;
  // From 0 to 1: how much its phase says.
  float strength;
};

struct WritePhasors {
  STILLVOX_HOST_DEVICE void Visit(const Work& work, int tile, const TileState& state,
                                  int voxel) const {
    if (!state.complex) return;
    const int64_t at = VoxelIndex(work, tile, voxel);
    Complex phasor = {};
    if (IsPresent(VoxelOf(work.image, at))) {
      const Polar polar(work, tile, state, voxel);
      phasor = polar.direction * polar.strength;
    }
    work.phasors[at] = phasor;
  }
};

// Adds up the phase steps along kAxis over one side of the square.
template <int kAxis>
struct SumPhaseSteps {
  STILLVOX_HOST_DEVICE void Visit(const Work& work, int tile, const TileState& state,
                                  int voxel) const {
    if (!state.complex) return;
    const Line<kAxis> along(work.padded, voxel);
    const Line<(kAxis + 1) % 3> across(work.padded, voxel);
    const int64_t at = VoxelIndex(work, tile, voxel);
    Complex sum = {};
    STILLVOX_UNROLL
    for (int i = -kSquare / 2; i <= kSquare / 2; ++i) {
      if (!along.Has(1) || !across.Has(i)) continue;
      const Complex* phasor = work.phasors + (at + i * across.stride);
      sum = sum + phasor[along.stride] * Conjugate(phasor[0]);
    }
    work.smoothed[1][at] = sum;
  }
};

// Adds those up over the other side, and brings the mean near unit length.
template <int kAxis>
struct WritePhaseSteps {
  STILLVOX_HOST_DEVICE void Visit(const Work& work, int tile, const TileState& state,
                                  int voxel) const {
    if (!state.complex) return;
    const Line<(kAxis + 2) % 3> across(work.padded, voxel);
    const int64_t at = VoxelIndex(work, tile, voxel);
    Complex sum = {};
    STILLVOX_UNROLL
    for (int i = -kSquare / 2; i <= kSquare / 2; ++i) {
      if (across.Has(i)) sum = sum + work.smoothed[1][at + i * across.stride];
    }
    const Complex step = sum * (1.0F / (kSquare * kSquare));
    work.phase_steps[at] =
        step *
        (1 / std::sqrt(step.real * step.real + step.imag * step.imag + kWeakStep * kWeakStep));
  }
};

// The mean of a phasor and its live neighbours along kAxis, each turned by the step between them.
template <int kAxis>
struct SmoothPhasors {
  STILLVOX_HOST_DEVICE void Visit(const Work& work, int tile, const TileState& state,
                                  int voxel) const {
    if (!state.complex) return;
    const Line<kAxis> along(work.padded, voxel);
    const int64_t at = VoxelIndex(work, tile, voxel);
    // Loads are clamped and not skipped, so that all can be under way at once.
    const int64_t ahead = along.Has(1) ? at + along.stride : at;
    const int64_t behind = along.Has(-1) ? at - along.stride : at;
    const float has_ahead = IsPresent(VoxelOf(work.image, ahead)) && ahead != at ? 1 : 0;
    const float has_behind = IsPresent(VoxelOf(work.image, behind)) && behind != at ? 1 : 0;
    const Complex sum = from[at] + from[ahead] * Conjugate(work.phase_steps[at]) * has_ahead +
                        from[behind] * work.phase_steps[behind] * has_behind;
    to[at] = sum * (IsPresent(VoxelOf(work.image, at)) ? 1 / (1 + has_ahead + has_behind) : 0);
  }

  const Complex* from;
  Complex* to;
};

// Compares the phasors' lengths before and after the smoothing, over the cells that hold tissue.
struct FindTrust {
  enum { kBefore, kAfter, kSums };

  STILLVOX_HOST_DEVICE Sums<kSums> Visit(const Work& work, int tile, const TileState& state,
                                         int index) const {
    const float coverage = work.cell_values[work.CellIndex(tile, index)].coverage;
    if (!state.complex || coverage == 0) return {};
    const Point p = PointAt(work.cells, index);
    float before = 0;
    float after = 0;
    STILLVOX_KEEP_LOOP
    for (int r = 0; r < kCell * kCell; ++r) {
      const int64_t first = work.QuadIndex(tile, Work::RowOfCell(p, r)) * kCell;
      // Both are 0 where a voxel is not live.
      STILLVOX_UNROLL
      for (int i = 0; i < kCell; ++i) {
        before += Length(work.phasors[first + i]);
        after += Length(work.smoothed[0][first + i]);
      }
    }
    const double weight = work.tissue_weights[work.CellIndex(tile, index)] / coverage;
    return {{weight * before, weight * after}};
  }

  STILLVOX_HOST_DEVICE void Conclude(const Work& work, int tile, const Sums<kSums>& sums,
                                     TileState& state) const {
    const double left = sums.at[kBefore] > 0 ? sums.at[kAfter] / sums.at[kBefore] : 0;
    state.trust =
        static_cast<float>(Clamp((left - kIncoherent) / (kCoherent - kIncoherent), 0.0, 1.0));
    work.inputs.conditions[tile * kConditions + kTrustCondition] = state.trust;
  }
};

// They are zeros in a real tile, and the complex stem then adds nothing.
template <typename T>
struct WriteComplexFeatures {
  STILLVOX_HOST_DEVICE void Visit(const Work& work, int tile, const TileState& state,
                                  int voxel) const {
    const int64_t at = VoxelIndex(work, tile, voxel);
    float features[kFeatures] = {};
    if (state.complex && IsPresent(VoxelOf(work.image, at))) {
      const Polar polar(work, tile, state, voxel);
      const Complex smoothed = work.smoothed[0][at];
      const Complex turned = polar.direction * Conjugate(UnitPhasor(smoothed));
      features[0] = state.trust * Compress((turned.real - 1) * polar.sigmas, 2);
      features[1] = state.trust * Compress(turned.imag * polar.sigmas, 2);
      features[2] = state.trust * Length(smoothed);
      features[3] = state.trust * polar.strength;
    }
    StoreAs<T>(features, work.inputs.complex_features, at * kFeatures);
  }
};

}  // namespace stillvox::kernels::adaptive

#endif  // STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_PHASE_PASSES_H_
