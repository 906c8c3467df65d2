#ifndef STILLVOX_SERVER_MODELS_RESIDUAL_UNET_SIGMA_ESTIMATOR_H_
#define STILLVOX_SERVER_MODELS_RESIDUAL_UNET_SIGMA_ESTIMATOR_H_

#include <ATen/core/Tensor.h>

#include "server/models/layers/layers.h"
#include "server/models/residual_unet/kernels/estimator.h"
#include "server/models/residual_unet/kind.h"

namespace stillvox::residual_unet {

// Keeps the weights of the network that reads the noise level off a tile, for estimator.h to run.
class SigmaEstimator {
 public:
  SigmaEstimator(Weights& weights, const SigmaEstimatorSpec& spec);

  kernels::Estimator view() const { return {shape_, packed_.const_data_ptr()}; }

 private:
  kernels::EstimatorShape shape_;
  at::Tensor packed_;
};

}  // namespace stillvox::residual_unet

#endif  // STILLVOX_SERVER_MODELS_RESIDUAL_UNET_SIGMA_ESTIMATOR_H_
