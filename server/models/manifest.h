// manifest.json: what a model is, apart from its weights. docs/models.md and docs/own-models.md
// give the format.
#ifndef STILLVOX_SERVER_MODELS_MANIFEST_H_
#define STILLVOX_SERVER_MODELS_MANIFEST_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/backend.h"

namespace stillvox {

struct UNetLevel {
  int64_t channels = 0;
  // Residual blocks on the way down, and again on the way up unless the level is the last.
  int64_t blocks = 0;
  // Attention heads after each block; 0 for no attention.
  int64_t heads = 0;
};

struct UNetSpec {
  // Each has half the resolution of the one before.
  std::vector<UNetLevel> levels;
  int64_t groups = 0;
  int64_t embedding = 0;
  int64_t window = 0;
};

struct SigmaEstimatorSpec {
  // The estimator works on cells of this many voxels a side.
  static constexpr int64_t kCell = 4;

  int64_t filters = 0;
  int64_t channels = 0;
  // The side, in cells, of the box that estimates are averaged over.
  int64_t smoothing = 0;
};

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

enum class Architecture { kResidualUNet, kDiffusionUNet, kTorchScript, kAotInductor };

struct Manifest {
  ModelInfo info;
  Architecture architecture = Architecture::kResidualUNet;
  // Of the file that holds the weights.
  std::optional<uint32_t> crc32;

  // For kResidualUNet.
  UNetSpec unet;
  SigmaEstimatorSpec sigma_estimator;
  // For the others.
  Convention convention;
  DiffusionUNetSpec diffusion_unet;
};

// An error names the field that is wrong.
absl::StatusOr<Manifest> ParseManifest(std::string_view text);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_MANIFEST_H_
