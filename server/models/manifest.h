// manifest.json: what a model is, apart from its weights. docs/models.md and docs/own-models.md
// give the format.
#ifndef STILLVOX_SERVER_MODELS_MANIFEST_H_
#define STILLVOX_SERVER_MODELS_MANIFEST_H_

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/engine/backend.h"
#include "server/models/kinds.h"

namespace stillvox {

struct Manifest {
  ModelInfo info;
  ModelKind kind;
  // Of the file that holds the weights.
  std::optional<uint32_t> crc32;
};

// An error names the field that is wrong.
absl::StatusOr<Manifest> ParseManifest(std::string_view text);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_MANIFEST_H_
