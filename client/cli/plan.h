// Turns the names on the command line into tasks, and refuses any that would destroy data.
#ifndef STILLVOX_CLIENT_CLI_PLAN_H_
#define STILLVOX_CLIENT_CLI_PLAN_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/sidecars.h"
#include "client/formats/names.h"

namespace stillvox::client {

// In every name but those in `paths`, {} stands for the input's name without its extension.
struct FileSettings {
  std::vector<std::string> paths;  // IN OUT, or IN... FOLDER, or with `out_dir` only inputs.
  std::string out_dir;
  std::string sigma_map;
  std::string mask;
  std::string g_factor;
  std::string phase;
  std::string phase_out;
  std::string noise_map;
  std::string residual;
  std::vector<std::string> maps;  // NAME=FILE.
  std::string report;
  bool force = false;
  bool provenance = false;
};

struct MapFile {
  std::string name;  // Empty for the model's first output.
  std::string path;
  ImageFiles files;
  std::vector<Sidecar> sidecars;
};

// The files of one input. Optional ones are empty where not wanted.
struct Task {
  std::string input;
  std::string sigma_map;
  std::string mask;
  std::string g_factor;
  std::string phase;
  std::vector<MapFile> outputs;  // OUT first.
  MapFile phase_out;
  std::string report;
  bool provenance = false;  // Whether the images' headers say what made them.
};

// One entry for each input: an error if that input alone is at fault.
absl::StatusOr<std::vector<absl::StatusOr<Task>>> Plan(const FileSettings& settings);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_CLI_PLAN_H_
