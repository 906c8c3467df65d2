#include "server/models/unet/unet.h"

#include <c10/core/DeviceGuard.h>

#include "kernels/common/hopper.h"

namespace stillvox {
namespace {

bool IsHopper(at::Device device) {
  const c10::DeviceGuard guard(device);
  return device.is_cuda() && kernels::UseHopper();
}

}  // namespace

UNet::UNet(Weights& weights, const UNetSpec& spec)
    : UNet(CanFuse(spec) && IsHopper(weights.device()) ? Fused(weights, spec)
                                                       : Layered(weights, spec)) {}

}  // namespace stillvox
