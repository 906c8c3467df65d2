// What denoising a series needs of a model.
#ifndef STILLVOX_SERVER_MODELS_SERIES_VOLUME_MODEL_H_
#define STILLVOX_SERVER_MODELS_SERIES_VOLUME_MODEL_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "server/schedule/job_spec.h"

namespace stillvox::series {

// Volumes of one extent, with the settings that a TileTask has. The tensors are contiguous and lie
// on the model's device. All but `images` are optional.
struct Volumes {
  // (n, parts, z, y, x).
  at::Tensor images;
  // Bytes, (z, y, x).
  at::Tensor mask;
  std::span<const uint8_t> bricks;
  // Both (n, z, y, x).
  at::Tensor sigma;
  at::Tensor g_factor;
  float sigma_scale = 1;
  NoiseModel noise_model = NoiseModel::kGaussian;
  int coils = 0;
  // Flat regions and zeros are ordinary values.
  bool raw = false;
  // The noise is taken for white, whatever the volumes show.
  bool white_noise = false;
};

struct VolumeNoise {
  // Over the live voxels.
  double mean_sigma = 0;
  int64_t live_voxels = 0;
  bool is_magnitude = false;
};

struct Reading {
  // (n, z, y, x), and 0 where a voxel is not finite or is to be left alone.
  at::Tensor sigma;
  std::vector<VolumeNoise> volumes;
};

// Treats each volume on its own.
class VolumeModel {
 public:
  virtual ~VolumeModel() = default;

  // Replaces the images.
  virtual Reading Denoise(const Volumes& volumes) const = 0;
  // What Denoise would return, without its cost.
  virtual Reading ReadNoise(const Volumes& volumes) const = 0;
};

}  // namespace stillvox::series

#endif  // STILLVOX_SERVER_MODELS_SERIES_VOLUME_MODEL_H_
