// Finds a dataset's images, and the files that each inherits.
#ifndef STILLVOX_CLIENT_CLI_BIDS_DATASET_H_
#define STILLVOX_CLIENT_CLI_BIDS_DATASET_H_

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/bids/name.h"

namespace stillvox::client::bids {

namespace fs = std::filesystem;

// Every path is from the dataset's root.
struct Scan {
  std::string Participant() const { return *path.begin(); }
  std::string Datatype() const { return path.parent_path().filename(); }
  fs::path Result() const;

  fs::path path;
  Name name;
  std::vector<fs::path> sidecars;  // The JSON files that apply, the most general first.
  // The nearest .bval, .bvec and aslcontext.tsv, each with the path of its copy.
  std::map<fs::path, fs::path> tables;
};

// A file or folder that has no result, and why.
struct Note {
  fs::path path;
  std::string text;
};

struct Listing {
  std::vector<Scan> scans;
  std::vector<Note> left;    // Images that are not named as BIDS has it.
  std::vector<Note> failed;  // Folders that cannot be read.
};

// The names of the sub-* folders, sorted.
absl::StatusOr<std::vector<std::string>> ListParticipants(const fs::path& root);

// Follows links, and passes over hidden files.
Listing ListImages(const fs::path& root, const std::vector<std::string>& participants);

}  // namespace stillvox::client::bids

#endif  // STILLVOX_CLIENT_CLI_BIDS_DATASET_H_
