#ifndef STILLVOX_SERVER_MODELS_UNET_UNET_H_
#define STILLVOX_SERVER_MODELS_UNET_UNET_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <span>
#include <utility>

#include "server/models/layers/layers.h"
#include "server/models/manifest.h"

namespace stillvox {

// The residual UNet. models/stillvox_models/unet.py is the same network, for training.
class UNet {
 public:
  static constexpr int64_t kFeatures = 4;
  static constexpr int64_t kConditions = 3;

  // The fastest form that the device and the network's widths allow.
  UNet(Weights& weights, const UNetSpec& spec);

  // A layer at a time, with the libraries' convolutions.
  static UNet Layered(Weights& weights, const UNetSpec& spec);
  // On our own convolutions, in float16. It needs a Hopper GPU, or much patience on the CPU.
  static UNet Fused(Weights& weights, const UNetSpec& spec);
  static bool CanFuse(const UNetSpec& spec);

  // `features` is (n, kFeatures, z, y, x) with channels last in the compute type, and `conditions`
  // is float32 (n, kConditions). Returns (n, 1, z, y, x): the noise, in units of sigma.
  //
  // `bricks`, if not empty, is each item's TileTask::bricks in turn. Dead bricks count as outside
  // the volume. The features there must be zero, and the result there may be anything.
  at::Tensor operator()(const at::Tensor& features, const at::Tensor& conditions,
                        std::span<const uint8_t> bricks = {}) const {
    return run_(features, conditions, bricks);
  }

 private:
  using Function =
      std::function<at::Tensor(const at::Tensor&, const at::Tensor&, std::span<const uint8_t>)>;

  explicit UNet(Function run) : run_(std::move(run)) {}

  Function run_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_UNET_UNET_H_
