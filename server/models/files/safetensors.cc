#include "server/models/files/safetensors.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace stillvox {
namespace {

using nlohmann::json;

constexpr uint64_t kMaxIndexBytes = 16 << 20;

// The list under `key`, if it holds nothing but sizes.
std::optional<std::vector<int64_t>> Sizes(const json& entry, const char* key) {
  const auto is_size = [](const json& value) {
    return value.is_number_unsigned() && value.get<int64_t>() >= 0;
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || !std::ranges::all_of(*list, is_size)) return {};
  return list->get<std::vector<int64_t>>();
}

absl::StatusOr<StoredTensor> ReadEntry(const json& entry, std::string_view data) {
  const auto shape = Sizes(entry, "shape");
  const auto offsets = Sizes(entry, "data_offsets");
  if (!shape || !offsets || offsets->size() != 2 || !entry.contains("dtype")) {
    return absl::InvalidArgumentError("needs a dtype, a shape and two data_offsets");
  }
  StoredTensor tensor = {.shape = *shape};
  if (entry["dtype"] == "F16") {
    tensor.type = StoredTensor::Type::kFloat16;
  } else if (entry["dtype"] == "BF16") {
    tensor.type = StoredTensor::Type::kBFloat16;
  } else if (entry["dtype"] != "F32") {
    return absl::InvalidArgumentError("has a dtype other than F16, BF16 and F32");
  }
  const int64_t begin = offsets->front();
  const int64_t end = offsets->back();
  if (begin > end || std::cmp_greater(end, data.size())) {
    return absl::InvalidArgumentError(absl::StrCat("lies at bytes ", begin, " to ", end, " of ",
                                                   data.size(), "; the file may be truncated"));
  }
  int64_t bytes = tensor.type == StoredTensor::Type::kFloat32 ? 4 : 2;
  bool overflow = false;
  for (const int64_t size : tensor.shape) overflow |= __builtin_mul_overflow(bytes, size, &bytes);
  if (overflow || bytes != end - begin) {
    return absl::InvalidArgumentError(
        absl::StrCat("has ", end - begin, " bytes, which do not match its shape"));
  }
  tensor.bytes = data.substr(begin, bytes);
  return tensor;
}

}  // namespace

absl::StatusOr<StoredTensors> ParseSafetensors(std::string_view file) {
  uint64_t length = 0;
  if (file.size() >= sizeof(length)) std::memcpy(&length, file.data(), sizeof(length));
  if (length == 0 || length > std::min(kMaxIndexBytes, file.size() - sizeof(length))) {
    return absl::InvalidArgumentError("not a safetensors file, or a truncated one");
  }
  const json index =
      json::parse(file.substr(sizeof(length), length), nullptr, /*allow_exceptions=*/false);
  if (!index.is_object()) return absl::InvalidArgumentError("the index is not a JSON object");
  StoredTensors tensors;
  for (const auto& [name, entry] : index.items()) {
    if (name == "__metadata__") continue;
    absl::StatusOr<StoredTensor> tensor = ReadEntry(entry, file.substr(sizeof(length) + length));
    if (!tensor.ok()) {
      return absl::InvalidArgumentError(absl::StrCat("tensor ", absl::CEscape(name.substr(0, 200)),
                                                     " ", tensor.status().message()));
    }
    tensors.emplace(name, *std::move(tensor));
  }
  return tensors;
}

}  // namespace stillvox
