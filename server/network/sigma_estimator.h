#ifndef STILLVOX_SERVER_NETWORK_SIGMA_ESTIMATOR_H_
#define STILLVOX_SERVER_NETWORK_SIGMA_ESTIMATOR_H_

#include <ATen/core/Tensor.h>

#include "kernels/tile/estimator.h"
#include "server/network/layers.h"
#include "server/network/manifest.h"

namespace stillvox {

// Keeps the weights of the network that reads the noise level off a tile, for kernels/tile to run.
class SigmaEstimator {
 public:
  SigmaEstimator(Weights& weights, const SigmaEstimatorSpec& spec);

  kernels::Estimator view() const { return {shape_, packed_.const_data_ptr()}; }

 private:
  kernels::EstimatorShape shape_;
  at::Tensor packed_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_NETWORK_SIGMA_ESTIMATOR_H_
