// Writes what a task returns.
#ifndef STILLVOX_CLIENT_CLI_OUTPUTS_H_
#define STILLVOX_CLIENT_CLI_OUTPUTS_H_

#include "absl/status/status.h"
#include "client/cli/inputs.h"
#include "client/formats/provenance.h"
#include "stillvox/job.h"

namespace stillvox::client {

// How OUT is stored, and the phase if there is one.
struct OutputEncodings {
  Encoding image;
  Encoding phase;
  // Whether the image is of integers whose slope is still to be chosen.
  bool free_slope = false;
};

// `type` is that of --type; nothing means as the input is.
absl::StatusOr<OutputEncodings> ChooseEncodings(std::optional<Scalar> type, const Task& task,
                                                const Inputs& inputs);

Provenance ProvenanceOf(const Inputs& inputs, const Job& job, const Result& result);

// With a phase, OUT, the residual and the report are those of the magnitude. Returns warnings.
absl::StatusOr<std::vector<std::string>> WriteOutputs(const Task& task, const Inputs& inputs,
                                                      const OutputEncodings& encodings,
                                                      const Job& job, Result result,
                                                      OutputFiles& files);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_CLI_OUTPUTS_H_
