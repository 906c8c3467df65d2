// From the UNet's answer to the denoised tile: `subtract_noise` and the end of `forward`.
#ifndef STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_FINISH_PASS_H_
#define STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_FINISH_PASS_H_

#include <cmath>
#include <cstdint>

#include "server/models/adaptive_unet/kernels/phase_passes.h"
#include "server/models/adaptive_unet/kernels/work.h"

namespace stillvox::kernels::adaptive {

// An answer of the UNet in the image's units.
STILLVOX_HOST_DEVICE float InImageUnits(float answer, float sigma) {
  return Clamp(answer * sigma, -kLargest, kLargest);
}

// The UNet leaves the floor that all coils but one add to a root sum of squares.
STILLVOX_HOST_DEVICE float WithoutFloor(float magnitude, float floor) {
  if (magnitude <= floor) return 0;
  return floor == 0 ? magnitude : std::sqrt(magnitude - floor) * std::sqrt(magnitude + floor);
}

template <typename T>
struct SubtractNoise {
  STILLVOX_HOST_DEVICE void Visit(const Work& work, int tile, const TileState& state,
                                  int quad) const {
    const int64_t at = work.QuadIndex(tile, quad);
    const Quad image = work.image[at];
    if (!IsAnyPresent(image)) return;
    const Quad sigma = work.sigma[at];
    const auto noise = LoadAs<T, kCell>(work.noise.of_value, at * kCell);
    const float floor = state.coils > 1 ? std::sqrt(2 * static_cast<float>(state.coils - 1)) : 0;
    const float sign = state.gain < 0 ? -1 : 1;
    Quad result;
    bool changes[kCell];
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) {
      const float value = sign * image.at[i];
      // What is not positive is no magnitude's noise. An absent voxel fails the first test.
      changes[i] =
          std::fabs(value) < kLargest && sigma.at[i] != 0 && (state.coils == 0 || value > 0);
      result.at[i] = value - InImageUnits(noise.at[i], sigma.at[i]);
      if (state.coils > 0) result.at[i] = WithoutFloor(result.at[i], floor * sigma.at[i]);
      result.at[i] *= sign;
    }

    const Unpadded part(work.extent, PointAt(work.quads, quad));
    Quad real = part.Read(state.tile.image);
    if (state.complex) {
      float* imaginary_parts = state.tile.image + Count(work.extent);
      Quad imag = part.Read(imaginary_parts);
      const auto along = LoadAs<T, kCell>(work.noise.along, at * kCell);
      const auto across = LoadAs<T, kCell>(work.noise.across, at * kCell);
      STILLVOX_UNROLL
      for (int i = 0; i < kCell; ++i) {
        if (!changes[i]) continue;
        const Complex step = {InImageUnits(-along.at[i], sigma.at[i]),
                              InImageUnits(-across.at[i], sigma.at[i])};
        const Complex reference = UnitPhasor(work.smoothed[0][at * kCell + i]) * state.trust;
        const Complex phase = UnitPhasor(Complex{real.at[i], imag.at[i]} + step * reference);
        imag.at[i] = result.at[i] * phase.imag;
        result.at[i] *= phase.real;
      }
      part.Write(imag, imaginary_parts);
    }
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) real.at[i] = changes[i] ? result.at[i] : real.at[i];
    part.Write(real, state.tile.image);
  }
};

}  // namespace stillvox::kernels::adaptive

#endif  // STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_FINISH_PASS_H_
