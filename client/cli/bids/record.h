// A result's sidecar, and what it tells a later run.
#ifndef STILLVOX_CLIENT_CLI_BIDS_RECORD_H_
#define STILLVOX_CLIENT_CLI_BIDS_RECORD_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/bids/derivative.h"
#include "client/cli/bids/study.h"
#include "client/formats/output_file.h"
#include "client/formats/provenance.h"

namespace stillvox::client::bids {

// The sidecar's key for all that is not BIDS's own.
inline constexpr char kRecordKey[] = "Stillvox";

// What a run's results are made from.
struct Sources {
  // Reads the sidecars, and takes the checksums of the other files.
  static absl::StatusOr<Sources> Read(const Folders& folders, const Study& study, const Run& run);

  // Of the files, and of `recipe`: all else that decides the results.
  std::string Checksum(const std::string& recipe) const;

  // For each scan: the JSON that it inherits, with its references made to hold in the derivative.
  std::map<fs::path, std::string> metadata;
  std::map<fs::path, std::string> checksums;
};

// What was found out about an echo.
struct Findings {
  Provenance provenance;
  double signal = 0;  // The mean magnitude of tissue.
};

// Whether all of the run's results are as they were written from sources with this checksum.
bool IsUpToDate(const fs::path& out, const Run& run, const std::string& checksum);

// Call it once `files` has the run's other results. `findings` has an entry for each echo.
absl::Status AddSidecars(const fs::path& out, const Run& run, const Sources& sources,
                         const std::string& checksum, const std::vector<Findings>& findings,
                         OutputFiles& files);

}  // namespace stillvox::client::bids

#endif  // STILLVOX_CLIENT_CLI_BIDS_RECORD_H_
