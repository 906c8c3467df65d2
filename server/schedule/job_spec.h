// What a client asks for. denoise.proto documents the fields.
#ifndef STILLVOX_SERVER_SCHEDULE_JOB_SPEC_H_
#define STILLVOX_SERVER_SCHEDULE_JOB_SPEC_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/volume/extent.h"
#include "server/volume/voxels.h"

namespace stillvox {

enum class Priority { kLow, kNormal, kUrgent };
enum class NoiseModel { kUnspecified, kGaussian, kRician };
enum class MaskMode { kNone, kProvided, kAutomatic };
enum class MapMode { kNone, kShared, kPerVolume };
enum class FrameMode { kSeparate, kJoint, kJointIfSupported };

enum class Input { kImage, kSigmaMap, kMask, kGFactor };
inline constexpr int kInputCount = 4;

// The settings whose use the server confirms.
enum class Control { kVolumeSigmas, kCoils, kGFactor, kSigmaScale, kJointFrames };

struct OutputSpec {
  std::string name;
  std::optional<VoxelType> type;
};

// Not validated: PlanJob does that.
struct JobSpec {
  std::string model;
  uint32_t model_version = 0;
  uint64_t x = 0;
  uint64_t y = 0;
  uint64_t z = 0;
  uint64_t channels = 0;
  uint64_t frames = 0;
  VoxelType voxel_type = VoxelType::kFloat32;
  double spacing[3] = {};
  std::optional<double> sigma;
  MapMode sigma_map = MapMode::kNone;
  NoiseModel noise_model = NoiseModel::kUnspecified;
  MaskMode mask_mode = MaskMode::kNone;
  double strength = 1;
  Priority priority = Priority::kNormal;
  std::vector<OutputSpec> outputs;
  double intensity_scale = 0;
  bool raw = false;
  Extent tile_offset;
  std::string request_id;
  std::optional<std::vector<double>> volume_sigmas;
  uint32_t coils = 0;
  MapMode g_factor = MapMode::kNone;
  double sigma_scale = 1;
  FrameMode frame_mode = FrameMode::kSeparate;

  bool gives_sigma() const { return sigma || volume_sigmas || sigma_map != MapMode::kNone; }
};

// Those that the spec sets.
std::vector<Control> ControlsOf(const JobSpec& spec);

// Whether `text` has 1 to 64 letters, digits, '-', '_' or '.', and nothing else.
bool IsPlainName(std::string_view text);

// Text from outside, made fit for a message: quoted, escaped and cut short.
std::string Quoted(std::string_view text);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_SCHEDULE_JOB_SPEC_H_
