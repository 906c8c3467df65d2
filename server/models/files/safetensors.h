// Reads the safetensors format: a length, a JSON index, then the tensors' bytes.
#ifndef STILLVOX_SERVER_MODELS_FILES_SAFETENSORS_H_
#define STILLVOX_SERVER_MODELS_FILES_SAFETENSORS_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace stillvox {

struct StoredTensor {
  enum class Type { kFloat16, kBFloat16, kFloat32 };

  Type type = Type::kFloat32;
  std::vector<int64_t> shape;
  // Exactly as many as the type and shape need, in the file's memory, with no alignment.
  std::string_view bytes;
};

using StoredTensors = std::map<std::string, StoredTensor>;

// The result points into `file`. An error names the tensor that is wrong.
absl::StatusOr<StoredTensors> ParseSafetensors(std::string_view file);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_FILES_SAFETENSORS_H_
