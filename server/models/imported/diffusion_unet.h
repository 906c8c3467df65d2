#ifndef STILLVOX_SERVER_MODELS_IMPORTED_DIFFUSION_UNET_H_
#define STILLVOX_SERVER_MODELS_IMPORTED_DIFFUSION_UNET_H_

#include "server/models/files/safetensors.h"
#include "server/models/imported/network.h"
#include "server/models/manifest.h"

namespace stillvox {

// The UNet of diffusion models, in MONAI's form or with scale and shift, on our kernels.
// models/stillvox_models/diffusion_unet.py is the same network. Errors are torch's exceptions.
Network NewDiffusionUNet(StoredTensors tensors, const Manifest& manifest, at::Device device);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_IMPORTED_DIFFUSION_UNET_H_
