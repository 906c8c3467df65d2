#ifndef STILLVOX_SERVER_MODELS_RESIDUAL_UNET_NOISE_POLICY_H_
#define STILLVOX_SERVER_MODELS_RESIDUAL_UNET_NOISE_POLICY_H_

#include "server/schedule/signature.h"

namespace stillvox::residual_unet {

// An image without a negative voxel is a magnitude. Only the last voxel can show that, but it
// nearly always does, so tiles run as Rician meanwhile.
inline NoiseChoice RicianUnlessNegative(const JobSpec& spec, const ImageSoFar& image) {
  if (image.has_negative) return {NoiseModel::kGaussian};
  return {NoiseModel::kRician, image.complete || spec.voxel_type == VoxelType::kUint16};
}

}  // namespace stillvox::residual_unet

#endif  // STILLVOX_SERVER_MODELS_RESIDUAL_UNET_NOISE_POLICY_H_
