// Denoises the echoes and parts of one run as one job.
#ifndef STILLVOX_CLIENT_CLI_BIDS_RUN_H_
#define STILLVOX_CLIENT_CLI_BIDS_RUN_H_

#include <string>

#include "client/cli/batch.h"
#include "client/cli/bids/record.h"

namespace stillvox::client::bids {

// What all runs of a command share.
struct Context {
  const Folders& folders;
  const DenoiseSettings& settings;
  Batch& batch;
};

// Writes all of the run's results, or none. `checksum` is that of the sources, and `index` the
// run's in the batch. Returns a line that sums it up.
absl::StatusOr<std::string> DenoiseRun(const Context& context, const Run& run,
                                       const Sources& sources, const std::string& checksum,
                                       size_t index);

}  // namespace stillvox::client::bids

#endif  // STILLVOX_CLIENT_CLI_BIDS_RUN_H_
