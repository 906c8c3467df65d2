// Denoises the MR series in a folder of DICOM files. InitialiseToolkit() must have been called.
#ifndef STILLVOX_CLIENT_DICOM_FOLDER_H_
#define STILLVOX_CLIENT_DICOM_FOLDER_H_

#include <functional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "stillvox/job.h"

namespace stillvox::client::dicom {

struct FolderSettings {
  // Without its arrays and outputs.
  Job job = {.frame_mode = FrameMode::kJointIfSupported};
  // Each result's UIDs are DeriveUid(uid_seed, the source's UID). Empty draws a random seed.
  std::string uid_seed;
  std::stop_token stop;
  // Denoises an image of no stated component even if it looks like a phase.
  bool not_phase = false;
  // Denoises images that are marked as derived, unless they say what else they are.
  bool derived = false;
};

// What became of a series, of a part of one, or of a file that belongs to none.
struct Outcome {
  enum class Kind { kDenoised, kLeftOut, kFailed };

  Kind kind = Kind::kFailed;
  // One of a few fixed words that hold no patient data, such as "localiser". docs/dicom.md has all.
  std::string cause;
  // A line for the user. It names series and files, and so may hold patient data.
  std::string message;
  // With the cause "server", the code that the Denoiser returned.
  absl::StatusCode code = absl::StatusCode::kOk;
  // The input files that it concerns. Each is in exactly one outcome.
  std::vector<std::string> sources;
  // Of a denoised series: the result of each source, in Explicit or Implicit VR Little Endian.
  std::vector<std::string> files;
  // Of a denoised series: lines like `message`.
  std::vector<std::string> warnings;
};

// Runs a job. It is given voxels and spacing, and nothing else of the files.
using Denoiser = std::function<absl::StatusOr<Result>(const Job&)>;

// Reads `in` and its subfolders, and makes a folder in `out` for each series, which appears whole
// or not at all and replaces an earlier result for that series. Calls `denoise` and `report` on the
// calling thread. Fails only if a folder cannot be used, or on a stop request.
absl::Status DenoiseFolder(const std::string& in, const std::string& out,
                           const FolderSettings& settings, const Denoiser& denoise,
                           const std::function<void(const Outcome&)>& report);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_FOLDER_H_
