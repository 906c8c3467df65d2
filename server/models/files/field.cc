#include "server/models/files/field.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace stillvox {

void Field::Require(bool holds, std::string_view what) const {
  if (holds) return;
  const std::string shown =
      value_.is_primitive() ? value_.dump().substr(0, 80) : absl::StrCat("an ", value_.type_name());
  throw std::invalid_argument(
      absl::StrCat(path_.empty() ? "the text" : path_, " is ", shown, "; it must be ", what));
}

Field Field::operator[](const char* key) const {
  Require(value_.is_object(), "an object");
  std::string path = absl::StrCat(path_, path_.empty() ? "" : ".", key);
  if (!value_.contains(key)) throw std::invalid_argument(path + " is missing");
  return {value_[key], std::move(path)};
}

bool Field::Has(const char* key) const { return value_.contains(key); }

std::vector<Field> Field::List(size_t most) const {
  Require(value_.is_array() && !value_.empty() && value_.size() <= most,
          absl::StrCat("a list of 1 to ", most));
  std::vector<Field> fields;
  fields.reserve(value_.size());
  for (const auto& entry : value_) {
    fields.emplace_back(entry, absl::StrCat(path_, "[", fields.size(), "]"));
  }
  return fields;
}

std::vector<Field> Field::Tuple(size_t size) const {
  Require(value_.is_array() && value_.size() == size, absl::StrCat("a list of ", size));
  return List(size);
}

bool Field::Boolean() const {
  Require(value_.is_boolean(), "true or false");
  return value_.get<bool>();
}

double Field::Number() const {
  Require(value_.is_number() && std::abs(value_.get<double>()) <= 1e30, "a number within 1e30");
  return value_.get<double>();
}

size_t Field::IndexIn(const std::vector<std::string_view>& words) const {
  const auto word = std::ranges::find(words, value_.is_string() ? Text(1000) : "");
  Require(word != words.end(), absl::StrCat("one of ", absl::StrJoin(words, ", ")));
  return word - words.begin();
}

int64_t Field::Integer(int64_t least, int64_t most) const {
  Require(value_.is_number_unsigned() && std::cmp_less_equal(value_.get<uint64_t>(), most) &&
              value_.get<int64_t>() >= least,
          absl::StrCat("an integer from ", least, " to ", most));
  return value_.get<int64_t>();
}

int64_t Field::OddInteger(int64_t most) const {
  const int64_t value = Integer(1, most);
  Require(value % 2 == 1, "odd");
  return value;
}

std::string Field::Text(size_t most) const {
  Require(value_.is_string() && value_.get<std::string>().size() <= most,
          absl::StrCat("a string of at most ", most, " bytes"));
  return value_.get<std::string>();
}

std::string Field::Name() const {
  std::string name = Text(64);
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  };
  Require(!name.empty() && std::ranges::all_of(name, is_plain),
          "letters, digits, '-', '_' and '.'");
  return name;
}

TileRule ReadTiling(const Field& field, int64_t multiple) {
  return {.multiple = multiple,
          .overlap = field["overlap"].Integer(0, 64),
          .max_voxels = field["max_voxels"].Integer(1, INT32_MAX)};
}

void RequireKernelHeadSize(const Field& heads, int64_t channels, int64_t count) {
  const uint64_t size = channels / count;
  heads.Require(channels % count == 0 && std::has_single_bit(size) && size >= 8 && size <= 128,
                "such that a head has 8, 16, 32, 64 or 128 channels");
}

}  // namespace stillvox
