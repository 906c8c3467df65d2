#include "server/network/unet.h"

namespace stillvox {

UNet::UNet(Weights& weights, const UNetSpec& spec) : UNet(Layered(weights, spec)) {}

}  // namespace stillvox
