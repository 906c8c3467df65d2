// The weights of the network that reads the noise level off a tile.
// models/stillvox_models/sigma_estimator.py is the same network, and explains it.
#ifndef STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_ESTIMATOR_H_
#define STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_ESTIMATOR_H_

#include <cstddef>
#include <vector>

#include "kernels/common/types.h"

namespace stillvox::kernels {

struct EstimatorShape {
  static constexpr int kMaxWidth = 256;

  // Each from 1 to kMaxWidth.
  int filters = 0;
  int channels = 0;
  // The side, in cells, of the box that estimates are averaged over. Odd.
  int smoothing = 0;
};

// In host memory, and laid out as the Python network's parameters.
struct EstimatorWeights {
  // (filters, 4, 4, 4)
  const float* filters = nullptr;
  // (channels, filters + 3) and (channels)
  const float* mix = nullptr;
  const float* mix_bias = nullptr;
  // Each (channels, 3, 3, 3, channels). CUDA rounds them to float16.
  const float* convolutions[2] = {};
  // (2, channels) and (2)
  const float* head = nullptr;
  const float* head_bias = nullptr;
};

// The weights in the order that the executor reads them. The caller copies them to its memory.
std::vector<std::byte> PackEstimator(const EstimatorShape& shape, const EstimatorWeights& weights,
                                     Executor executor);

struct Estimator {
  EstimatorShape shape;
  // PackEstimator's bytes, aligned to 16.
  const void* packed = nullptr;
};

}  // namespace stillvox::kernels

#endif  // STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KERNELS_ESTIMATOR_H_
