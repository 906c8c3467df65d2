// What a caller asks for and what comes back. denoise.proto states the server's side in full.
#ifndef STILLVOX_CLIENT_INCLUDE_STILLVOX_JOB_H_
#define STILLVOX_CLIENT_INCLUDE_STILLVOX_JOB_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "stillvox/array.h"

namespace stillvox::client {

// kAuto is Gaussian for an image that is complex or signed, and Rician otherwise.
enum class NoiseModel { kAuto, kGaussian, kRician };

enum class Priority { kLow = 1, kNormal, kUrgent };

// Whether an image's channels and frames are one scan, which is denoised as a whole.
// kJointIfSupported is separate with a model or a server that cannot do that.
enum class FrameMode { kSeparate, kJoint, kJointIfSupported };

struct OutputRequest {
  // One of the model's outputs. A denoising model has "denoised", "residual", "sigma" and "mask".
  std::string name = "denoised";
  // By default complex64 for a complex map and float32 otherwise. Integers are rounded and clamped.
  std::optional<VoxelType> type;
  // Where to put the map. It must be large enough and overlap no input or other destination, and
  // its contents mean nothing after a failed call. If empty, the client supplies the memory.
  std::span<std::byte> destination;
};

// Only `image` is required. The arrays are read as they are sent, so they must stay alive and
// unchanged until the call has ended.
struct Job {
  ArrayView image;
  // Millimetres along x, y and z; zero if unknown.
  std::array<double, 3> spacing = {};

  std::string model;           // Empty selects the server's default.
  uint32_t model_version = 0;  // Zero selects the highest.

  // The standard deviation of the noise in each real component, in the image's own units: one
  // value, or a map of either x * y * z values or one for each voxel of the image. With neither,
  // the server estimates it.
  std::optional<double> sigma;
  std::span<const float> sigma_map;
  NoiseModel noise_model = NoiseModel::kAuto;

  // x * y * z values, non-zero where a voxel is to be denoised; or let the server find them.
  std::span<const uint8_t> mask;
  bool automatic_mask = false;

  double strength = 1;  // From 0 (the input) to 1 (the model's result).
  Priority priority = Priority::kNormal;
  // Empty selects the model's first output.
  std::vector<OutputRequest> outputs;

  // The intensity of bright tissue; zero leaves it to the server.
  double intensity_scale = 0;
  // Applies the model as a plain denoiser of Gaussian noise, as plug-and-play reconstruction needs.
  bool raw = false;
  // Moves the cuts between tiles.
  std::array<uint32_t, 3> tile_offset = {};
  // Names the job in the server's log. If empty, the server chooses.
  std::string request_id;

  // A server that is too old for one of the following fails the call with UNIMPLEMENTED, before any
  // voxel is sent. ModelInfo says which of them a model supports.

  // In place of `sigma`: one for each volume, the channel varying fastest.
  std::vector<double> volume_sigmas;
  // From 1 to 128: the image is the root sum of squares of this many coils' images, and sigma is
  // that of each coil's real part. Zero leaves it unset.
  uint32_t coils = 0;
  // How the noise's level varies in space, sized like `sigma_map`, which it excludes. The level is
  // this times the given sigma, or times a factor that the server estimates.
  std::span<const float> g_factor;
  // Multiplies the given or estimated sigma: from 0.01 to 100.
  double sigma_scale = 1;
  FrameMode frame_mode = FrameMode::kSeparate;
};

// The state of the current attempt. A retry starts again from zero.
struct Progress {
  int attempt = 1;
  uint64_t bytes_sent = 0;
  uint64_t bytes_to_send = 0;
  uint64_t tiles_done = 0;
  uint64_t tiles = 0;
  uint64_t bytes_received = 0;
  uint64_t bytes_to_receive = 0;

  // From 0 to 1, for a progress bar.
  double Fraction() const;
};

// One map. Copies share its voxels.
struct Output : ArrayView {
  std::string name;
  // Keeps `bytes` alive, unless they are the caller's destination. When the last copy goes, the
  // client reuses the memory.
  std::shared_ptr<const void> storage;
};

// The server's account of a job. Stages overlap.
struct StageTimes {
  absl::Duration receive;
  absl::Duration queue;
  absl::Duration compute;
  absl::Duration send;
  absl::Duration total;
};

struct Result {
  // In the order asked for, each complete and, unless it came through shared memory, verified
  // against the server's checksum.
  std::vector<Output> outputs;

  std::string request_id;
  std::string model;
  uint32_t model_version = 0;
  double sigma = 0;  // The mean, if it varies.
  bool sigma_estimated = false;
  NoiseModel noise_model = NoiseModel::kAuto;  // The one applied.
  uint64_t non_finite_voxels = 0;              // NaN and infinite voxels, left as they were.
  StageTimes times;

  std::string address;  // The entry of Options::addresses that answered.
  int attempts = 1;
  bool joint_frames = false;  // Whether the volumes were denoised as one scan.
  int connections = 1;        // Those that carried the job.

  // Why the result may be worse than the input, or biased. Show them to the user.
  std::vector<std::string> warnings;

  // The output of that name, or null.
  const Output* Find(std::string_view name) const;
};

struct ModelInfo {
  std::string name;
  uint32_t version = 0;
  std::string description;
  bool is_default = false;
  uint32_t input_channels = 1;
  std::vector<std::string> outputs;
  bool estimates_sigma = false;
  bool supports_coils = false;
  bool supports_g_factor = false;
  bool supports_sigma_scale = false;  // Of an estimated sigma; a given one can always be scaled.
  bool supports_joint_frames = false;
};

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_INCLUDE_STILLVOX_JOB_H_
