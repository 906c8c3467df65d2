// The default model's kind: a noise estimator and the residual UNet, on one real or complex volume
// at a time.
#ifndef STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KIND_H_
#define STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KIND_H_

#include <cstdint>
#include <memory>
#include <string_view>

#include "server/engine/backend.h"
#include "server/models/files/field.h"
#include "server/models/unet/spec.h"

namespace stillvox {

class Replica;
struct ModelSource;

namespace adaptive_unet {

struct Kind {
  static constexpr std::string_view kArchitecture = "adaptive_unet";
  static constexpr std::string_view kWeightsFile = "weights.safetensors";

  static Kind Read(const Field& root, ModelInfo& info);
  std::unique_ptr<Replica> Load(const ModelSource& source) const;

  UNetSpec unet;
  // The noise estimator's, over cells of 4x4x4 voxels.
  UNetSpec cell_network;
  // The side, in cells, of the box that their votes are averaged over.
  int64_t smoothing = 0;
};

}  // namespace adaptive_unet

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_ADAPTIVE_UNET_KIND_H_
