#ifndef STILLVOX_SERVER_MODELS_FILES_FIELD_H_
#define STILLVOX_SERVER_MODELS_FILES_FIELD_H_

#include <cstddef>
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/volume/extent.h"

namespace stillvox {

// A value of a manifest, and the path that leads to it. A failed check throws
// std::invalid_argument, with a message that names the field.
class Field {
 public:
  Field(const nlohmann::json& value, std::string path) : value_(value), path_(std::move(path)) {}

  // `what` finishes the sentence "it must be".
  void Require(bool holds, std::string_view what) const;

  Field operator[](const char* key) const;
  bool Has(const char* key) const;
  std::vector<Field> List(size_t most) const;
  std::vector<Field> Tuple(size_t size) const;

  bool Boolean() const;
  double Number() const;
  int64_t Integer(int64_t least, int64_t most) const;
  int64_t OddInteger(int64_t most) const;
  std::string Text(size_t most) const;
  // Text that may become a metric's label or a log's field.
  std::string Name() const;

  // The word's place in `words`.
  template <typename Result>
  Result Choice(const std::vector<std::string_view>& words) const {
    return static_cast<Result>(IndexIn(words));
  }

 private:
  size_t IndexIn(const std::vector<std::string_view>& words) const;

  const nlohmann::json& value_;
  std::string path_;
};

// Reads `overlap` and `max_voxels`.
TileRule ReadTiling(const Field& field, int64_t multiple);

// Requires that the attention kernels take `count` heads over `channels`.
void RequireKernelHeadSize(const Field& heads, int64_t channels, int64_t count);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_FILES_FIELD_H_
