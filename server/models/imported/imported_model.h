#ifndef STILLVOX_SERVER_MODELS_IMPORTED_IMPORTED_MODEL_H_
#define STILLVOX_SERVER_MODELS_IMPORTED_IMPORTED_MODEL_H_

#include <span>
#include <utility>

#include "server/models/imported/kinds.h"
#include "server/models/imported/network.h"
#include "server/models/replica.h"

namespace stillvox::imported {

// Takes tiles to the axes, units and extents that a network was trained on, and its answers back.
// The network sees one tile at a time, because nothing says that it treats the items of a batch
// alike. Errors are torch's exceptions.
class ImportedModel : public Replica {
 public:
  ImportedModel(Network network, Convention convention, const ModelSource& source)
      : network_(std::move(network)),
        signature_(source.info.signature),
        tiling_(source.info.tiling),
        convention_(std::move(convention)),
        device_(source.device) {}

  void Run(std::span<TileTask> tasks) const override;

 private:
  Extent Padded(const Extent& extent) const;
  // The network's answer to gain * image + offset, as float32 (1, channels, z, y, x).
  at::Tensor Predict(const at::Tensor& image, double gain, double offset, double sigma) const;
  at::Tensor Compute(const TileTask& task) const;

  Network network_;
  Signature signature_;
  TileRule tiling_;
  Convention convention_;
  at::Device device_;
};

}  // namespace stillvox::imported

#endif  // STILLVOX_SERVER_MODELS_IMPORTED_IMPORTED_MODEL_H_
