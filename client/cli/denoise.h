#ifndef STILLVOX_CLIENT_CLI_DENOISE_H_
#define STILLVOX_CLIENT_CLI_DENOISE_H_

#include <optional>
#include <stop_token>

#include "client/cli/connection.h"
#include "client/cli/inputs.h"
#include "client/cli/plan.h"
#include "client/formats/samples.h"
#include "stillvox/job.h"

namespace stillvox::client {

struct DenoiseSettings {
  FileSettings files;
  InputSettings inputs;
  Job job;  // Without its arrays and outputs.
  // Nothing leaves it to each file's format.
  std::optional<FrameMode> frames;
  // How OUT is stored; nothing means as the input is.
  std::optional<Scalar> type = Scalar::kFloat32;
  absl::Duration timeout = absl::InfiniteDuration();
  int files_at_once = 3;
  bool quiet = false;
  // Takes DICOM images that are marked as derived.
  bool derived = false;
};

// The job for a task, which refers to the arrays of `inputs`.
Job MakeJob(const DenoiseSettings& settings, const Task& task, const Inputs& inputs,
            const ModelInfo& model);

// The line that is printed for a task that has succeeded.
std::string Summarise(const Task& task, const Inputs& inputs, const Job& job, const Result& result,
                      absl::Duration elapsed);

// The `denoise` command. Prints its own results and errors, and says whether every file succeeded.
bool DenoiseFiles(const DenoiseSettings& settings, Connection& connection,
                  const std::stop_token& stop);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_CLI_DENOISE_H_
