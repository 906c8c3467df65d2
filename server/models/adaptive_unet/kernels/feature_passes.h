// The UNet's features of a real tile, or of a complex one's magnitude: the second half of
// `prepare`.
#ifndef STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_FEATURE_PASSES_H_
#define STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_FEATURE_PASSES_H_

#include <cmath>
#include <cstdint>

#include "server/models/adaptive_unet/kernels/cell_passes.h"
#include "server/models/adaptive_unet/kernels/sigma_passes.h"
#include "server/models/adaptive_unet/kernels/work.h"

namespace stillvox::kernels::adaptive {

// In sigmas. An outlier moves its neighbours' detail by no more than a 27th of this.
inline constexpr float kLargestStep = 32;

// In the UNet's units, and small enough to be squared.
STILLVOX_HOST_DEVICE float Scaled(float voxel, const TileState& state) {
  return Smaller(1e12F, Larger(-1e12F, voxel * state.gain));
}

STILLVOX_HOST_DEVICE float Compress(float value, float knee) {
  return knee * std::asinh(value / knee);
}

template <typename T>
struct WriteFeatures {
  STILLVOX_HOST_DEVICE void Visit(const Work& work, int tile, const TileState& state,
                                  int quad) const {
    const int64_t at = work.QuadIndex(tile, quad);
    const Quad image = work.image[at];
    const Quad sigma = work.sigma[at];
    Quad x;
    Quad relative;
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) {
      x.at[i] = Scaled(image.at[i], state);
      relative.at[i] = RelativeSigma(sigma.at[i], state.gain);
    }
    const Quad steps = MeanSteps(work, tile, quad, image, [&](int i, float neighbour) {
      const float limit = kLargestStep * relative.at[i];
      return Smaller(limit, Larger(-limit, x.at[i] - Scaled(neighbour, state)));
    });

    const float root_of_coils = std::sqrt(static_cast<float>(state.coils));
    float features[kCell * kFeatures] = {};
    STILLVOX_UNROLL
    for (int i = 0; i < kCell; ++i) {
      if (!IsPresent(image.at[i])) continue;
      const float local = x.at[i] - steps.at[i];
      const float floor = relative.at[i] * root_of_coils;
      features[kFeatures * i] = Compress(x.at[i], 4);
      // Fine detail in units of sigma, which 16 bits would lose beside a bright image.
      features[kFeatures * i + 1] = Compress(steps.at[i] / relative.at[i], 2);
      features[kFeatures * i + 2] = Clamp(relative.at[i] / state.typical, 0.0F, 16.0F);
      // How near a voxel is to a magnitude's noise floor.
      features[kFeatures * i + 3] =
          state.coils > 0 ? floor / std::sqrt(local * local + floor * floor) : 0;
    }
    StoreAs<T>(features, work.inputs.features, at * kCell * kFeatures);
  }
};

}  // namespace stillvox::kernels::adaptive

#endif  // STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KERNELS_FEATURE_PASSES_H_
