// What a model takes and returns, as far as planning a job needs to know.
#ifndef STILLVOX_SERVER_SCHEDULE_SIGNATURE_H_
#define STILLVOX_SERVER_SCHEDULE_SIGNATURE_H_

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "server/schedule/job_spec.h"

namespace stillvox {

enum class SigmaUse { kGivenOrEstimated, kGiven, kNone };

struct MapInfo {
  std::string name;
  int64_t channels = 1;
};

// What the upload has shown of a job's image.
struct ImageSoFar {
  bool has_negative = false;
  bool complete = false;
};

// The noise model that a job's tiles run with.
struct NoiseChoice {
  // Unspecified leaves it to the model, tile by tile.
  NoiseModel model = NoiseModel::kUnspecified;
  // Until it is settled, results are held back. If the model changes, the job starts again.
  bool settled = true;
};

// It must be settled once the image is complete, and stay as it is once it is settled.
using NoisePolicy = NoiseChoice (*)(const JobSpec& spec, const ImageSoFar& image);

// A model with a first pass sees every tile twice.
enum class Pass { kFirst, kMain };

// The host memory of a job's first pass, which counts towards the job's size.
struct FirstPassBytes {
  // For what the model finds in each tile.
  int64_t findings = 0;
  // For what it concludes from them all.
  int64_t conclusion = 0;
};

struct JobPlan;
using FirstPassSize = FirstPassBytes (*)(const JobPlan& plan);

// A tile is [frames, channels, z, y, x]. The defaults describe a model that denoises one real
// volume at a time.
struct Signature {
  bool joins_frames() const { return max_frames > 1; }
  bool denoises() const { return maps.empty(); }

  int64_t output_channels() const {
    int64_t sum = 0;
    for (const MapInfo& map : maps) sum += map.channels;
    return denoises() ? input_channels : sum;
  }

  // A tile's result replaces its image, so it takes this many floats for each voxel.
  int64_t widest() const { return std::max(input_channels, output_channels()); }

  SigmaUse sigma = SigmaUse::kGivenOrEstimated;
  bool removes_rician_bias = true;
  bool needs_intensity_scale = false;
  // Whether the model skips the bricks that a mask leaves out, and may be given a cropped tile.
  bool sparse = true;
  int64_t input_channels = 1;
  // In the order of the network's channels. None if the model returns its input denoised.
  std::vector<MapInfo> maps;

  // If `max_frames` is above 1, a tile has all frames of its job, which must be within these, and
  // is smaller in space the more there are. Otherwise each frame has tiles of its own.
  int64_t min_frames = 1;
  int64_t max_frames = 1;
  // Whether both parts of a complex tile come in one task, or each in one of its own. A model
  // that takes them together and has no noise policy may find a tile real, and choose its noise
  // model.
  bool takes_complex = false;
  // Whether a task comes with the job's mask. No voxel outside it then has a say in any inside.
  bool takes_mask = false;
  // Whether NaN and infinite voxels reach the model as they are, instead of being filled in.
  bool takes_holes = false;
  // Asked, as the image arrives, if the header leaves the noise model open. Without one the model
  // chooses for each tile.
  NoisePolicy noise_policy = nullptr;
  // Set by a model that needs a first pass over the whole job.
  FirstPassSize first_pass = nullptr;

  // Whether the model heeds a task's coils(), g_factor and sigma_scale(). If not, a job that needs
  // one is refused. With a g-factor, it also returns a voxel unchanged where `sigma_map` is 0.
  bool supports_coils = false;
  bool supports_g_factor = false;
  bool supports_sigma_scale = false;
  // Whether a model of one channel and one frame also takes the tiles of a joint job, which have
  // several frames. series_plan.h says how such a job is cut.
  bool supports_joint_frames = false;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_SCHEDULE_SIGNATURE_H_
