// The first default model: a sigma estimator and the residual UNet, on one real volume at a time.
#ifndef STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KIND_H_
#define STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KIND_H_

#include <cstdint>
#include <memory>
#include <string_view>

#include "server/engine/backend.h"
#include "server/models/files/field.h"
#include "server/models/unet/spec.h"

namespace stillvox {

class Replica;
struct ModelSource;

namespace residual_unet {

struct SigmaEstimatorSpec {
  // The estimator works on cells of this many voxels a side.
  static constexpr int64_t kCell = 4;

  int64_t filters = 0;
  int64_t channels = 0;
  // The side, in cells, of the box that estimates are averaged over.
  int64_t smoothing = 0;
};

struct Kind {
  static constexpr std::string_view kArchitecture = "residual_unet";
  static constexpr std::string_view kWeightsFile = "weights.safetensors";

  static Kind Read(const Field& root, ModelInfo& info);
  std::unique_ptr<Replica> Load(const ModelSource& source) const;

  UNetSpec unet;
  SigmaEstimatorSpec sigma_estimator;
};

}  // namespace residual_unet

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_RESIDUAL_UNET_KIND_H_
