// What a model must pass on every worker before it serves.
#ifndef STILLVOX_SERVER_ENGINE_MODEL_CHECK_H_
#define STILLVOX_SERVER_ENGINE_MODEL_CHECK_H_

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "server/engine/backend.h"
#include "server/engine/engine.h"

namespace stillvox {

// Loads a model and has every worker denoise a phantom whose clean form is known. Each answer must
// be nearer to the clean phantom than its input was, the same to the bit as those of the device's
// other workers, and near the answer of `reference`, if that is not null. GPU workers are also
// warmed up at full size.
//
// An imported model need not come near the clean phantom. Its answer must be finite and the same
// on a second run, and it must take a thin tile as well.
absl::StatusOr<std::shared_ptr<const Model>> LoadCheckedModel(const std::filesystem::path& folder,
                                                              Runtime& runtime, Runtime* reference,
                                                              Engine& engine);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_MODEL_CHECK_H_
