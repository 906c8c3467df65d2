// What a model takes and returns, as far as planning a job needs to know.
#ifndef STILLVOX_SERVER_SCHEDULE_SIGNATURE_H_
#define STILLVOX_SERVER_SCHEDULE_SIGNATURE_H_

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace stillvox {

enum class SigmaUse { kGivenOrEstimated, kGiven, kNone };

struct MapInfo {
  std::string name;
  int64_t channels = 1;
};

// The defaults describe the default model.
struct Signature {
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
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_SCHEDULE_SIGNATURE_H_
