#ifndef STILLVOX_SERVER_MODELS_RESIDUAL_UNET_DENOISER_H_
#define STILLVOX_SERVER_MODELS_RESIDUAL_UNET_DENOISER_H_

#include <ATen/core/Tensor.h>

#include <span>

#include "server/engine/backend.h"
#include "server/models/manifest.h"
#include "server/models/residual_unet/kernels/tile.h"
#include "server/models/residual_unet/sigma_estimator.h"
#include "server/models/unet/unet.h"

namespace stillvox {

// One model on one device, from tiles in the image's units to denoised ones. Each tile is
// normalised by its own intensities, so it needs nothing from the rest of its volume.
// kernels/tile.h beside it does everything around the UNet. Errors are torch's exceptions.
class Denoiser {
 public:
  Denoiser(StoredTensors tensors, const Manifest& manifest, at::Device device);

  // As Backend::Run, on the current stream. The host never touches a tile's voxels on a GPU.
  void Run(std::span<TileTask> tasks) const;

 private:
  Denoiser(Weights&& weights, const Manifest& manifest, at::Device device);

  // Queues the work on tiles that have one extent and one kind of mask.
  void RunGroup(std::span<TileTask* const> tasks, kernels::TileSummary* summaries) const;

  at::Device device_;
  at::ScalarType compute_type_;
  TileRule tiling_;
  SigmaEstimator estimator_;
  UNet unet_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_RESIDUAL_UNET_DENOISER_H_
