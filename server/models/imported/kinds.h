// Networks that were trained elsewhere. docs/own-models.md gives their manifests.
#ifndef STILLVOX_SERVER_MODELS_IMPORTED_KINDS_H_
#define STILLVOX_SERVER_MODELS_IMPORTED_KINDS_H_

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "server/engine/backend.h"
#include "server/models/files/field.h"

namespace stillvox {

class Replica;
struct ModelSource;

namespace imported {

struct DiffusionLevel {
  int64_t channels = 0;
  // Residual blocks on the way down; the way up has one more.
  int64_t blocks = 0;
  // Attention heads after each block; 0 for no attention.
  int64_t heads = 0;
  // The side of the attention's neighbourhood; 0 for all of the tile.
  int64_t window = 0;
};

struct DiffusionUNetSpec {
  enum class Bias { kNone, kRelative, kSlot };

  // Each has half the resolution of the one before.
  std::vector<DiffusionLevel> levels;
  // Two blocks at the last level's width, with the attention between them.
  DiffusionLevel middle;
  int64_t groups = 0;
  double epsilon = 0;
  int64_t embedding = 0;
  // Whether the embedding scales and shifts a block's second norm, or is added before it.
  bool scale_shift = false;
  // Whether residual blocks change the resolution, or plain convolutions.
  bool resampling_blocks = false;
  // Whether a neighbourhood shifts to stay inside the tile, or is cut at its faces.
  bool shift_windows = false;
  Bias bias = Bias::kNone;
  // On a GPU; the CPU computes in float32 anyway.
  bool float32 = false;
};

// How a network that was trained elsewhere is called, and what its answer means.
struct Convention {
  enum class Condition { kNone, kConstant, kSigma, kLogSigma, kTimestep };
  enum class Prediction { kSample, kResidual, kEpsilon, kVelocity, kMaps };

  // Whether the network's tensors are (n, c, x, y, z) or (n, c, z, y, x).
  bool x_first = false;
  // Tiles are padded to at least this on each axis.
  int64_t min_side = 1;
  // What 0 and the intensity scale become, if the signature needs that scale.
  double low = 0;
  double high = 1;
  Condition condition = Condition::kNone;
  // The constant, or the factor on sigma or its logarithm.
  double condition_value = 0;
  // Of each timestep, rising, in the network's units.
  std::vector<double> sigmas;
  Prediction prediction = Prediction::kSample;
  // For each of the signature's maps: whether it is an intensity, and so is scaled back.
  std::vector<bool> image_units;
};

struct DiffusionUNetKind {
  static constexpr std::string_view kArchitecture = "diffusion_unet";
  static constexpr std::string_view kWeightsFile = "weights.safetensors";

  static DiffusionUNetKind Read(const Field& root, ModelInfo& info);
  std::unique_ptr<Replica> Load(const ModelSource& source) const;

  Convention convention;
  DiffusionUNetSpec unet;
};

struct TorchScriptKind {
  static constexpr std::string_view kArchitecture = "torchscript";
  static constexpr std::string_view kWeightsFile = "model.pt";

  static TorchScriptKind Read(const Field& root, ModelInfo& info);
  std::unique_ptr<Replica> Load(const ModelSource& source) const;

  Convention convention;
};

struct AotInductorKind {
  static constexpr std::string_view kArchitecture = "aotinductor";
  static constexpr std::string_view kWeightsFile = "model.pt2";

  static AotInductorKind Read(const Field& root, ModelInfo& info);
  std::unique_ptr<Replica> Load(const ModelSource& source) const;

  Convention convention;
};

}  // namespace imported

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_IMPORTED_KINDS_H_
