// Decides which of a dataset's images are scans, and which of those are denoised together.
#ifndef STILLVOX_CLIENT_CLI_BIDS_STUDY_H_
#define STILLVOX_CLIENT_CLI_BIDS_STUDY_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/bids/dataset.h"

namespace stillvox::client::bids {

// A magnitude with or without its phase, or a real part with or without its imaginary one.
struct Echo {
  Scan image;
  std::optional<Scan> phase;
  std::optional<Scan> imaginary;
};

// One job. Its echoes are in order, and have the same parts.
struct Run {
  std::vector<const Scan*> Scans() const;

  std::vector<Echo> echoes;
};

struct Study {
  std::vector<Run> runs;
  std::map<fs::path, fs::path> results;  // Of each scan in a run.
  std::vector<Note> left;
  std::vector<Note> failed;
  std::vector<std::string> warnings;
};

Study PlanStudy(const fs::path& root, const std::vector<std::string>& participants);

}  // namespace stillvox::client::bids

#endif  // STILLVOX_CLIENT_CLI_BIDS_STUDY_H_
