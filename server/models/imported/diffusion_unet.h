#ifndef STILLVOX_SERVER_MODELS_IMPORTED_DIFFUSION_UNET_H_
#define STILLVOX_SERVER_MODELS_IMPORTED_DIFFUSION_UNET_H_

#include "server/models/imported/kinds.h"
#include "server/models/imported/network.h"
#include "server/models/replica.h"

namespace stillvox::imported {

// The UNet of diffusion models, in MONAI's form or with scale and shift, on our kernels.
// models/stillvox_models/diffusion_unet.py is the same network. Errors are torch's exceptions.
Network NewDiffusionUNet(const DiffusionUNetSpec& spec, const ModelSource& model);

}  // namespace stillvox::imported

#endif  // STILLVOX_SERVER_MODELS_IMPORTED_DIFFUSION_UNET_H_
