// What made a result. It holds no file name, time or address, so it says nothing of a patient, and
// the same job gives the same record.
#ifndef STILLVOX_CLIENT_FORMATS_PROVENANCE_H_
#define STILLVOX_CLIENT_FORMATS_PROVENANCE_H_

#include <cstdint>
#include <string>

#include "stillvox/job.h"

namespace stillvox::client {

struct Provenance {
  // Reads neither the job's voxels nor the result's.
  static Provenance Of(const Job& job, const Result& result);

  // An object on one line of ASCII, without '#', which starts a comment in several headers.
  std::string ToJson() const;
  // A sentence of at most 1024 printable ASCII characters, without a backslash, which starts with
  // "Denoised by stillvox".
  std::string ToText() const;

  std::string version;  // The program's.
  std::string model;
  uint32_t model_version = 0;
  std::string settings;  // As SettingsToJson() gives them.
  // In the image's units: the mean, if it varies. Zero if the model takes none.
  double sigma = 0;
  bool sigma_estimated = false;
  NoiseModel noise_model = NoiseModel::kAuto;  // The one applied.
  bool joint_frames = false;
  bool complex = false;    // Whether the image had a phase.
  std::string phase_turn;  // For a phase from a file of its own, what was taken for one turn.
};

// The job's options that bear on the result, but for the model, under the command line's names.
std::string SettingsToJson(const Job& job);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_FORMATS_PROVENANCE_H_
