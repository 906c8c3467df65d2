// The .bval, .bvec and .json files that share an image's name, and follow its result.
#ifndef STILLVOX_CLIENT_CLI_SIDECARS_H_
#define STILLVOX_CLIENT_CLI_SIDECARS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/output_file.h"

namespace stillvox::client {

struct Sidecar {
  std::string source;
  std::string copy;
};

// Up to 64 MiB. Errors name the file.
absl::StatusOr<std::string> ReadText(const std::string& path);

// Those that `input` has, and of which `output` has no exact copy yet.
std::vector<Sidecar> FindSidecars(const std::string& input, const std::string& output);

absl::Status CopySidecar(const Sidecar& sidecar, OutputFiles& files);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_CLI_SIDECARS_H_
