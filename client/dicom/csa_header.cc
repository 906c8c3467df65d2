#include "client/dicom/csa_header.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "absl/strings/numbers.h"

namespace stillvox::client::dicom {
namespace {

constexpr size_t kPrefixBytes = 16;
constexpr size_t kNameBytes = 64;
constexpr size_t kFieldBytes = 84;
constexpr size_t kValueCountOffset = 76;
constexpr size_t kValuePrefixBytes = 16;
constexpr size_t kValueLengthOffset = 4;

size_t WordAt(std::string_view bytes, size_t offset) {
  uint32_t word = 0;
  std::memcpy(&word, bytes.data() + offset, sizeof(word));
  return word;
}

std::string_view UpToNul(std::string_view text) { return text.substr(0, text.find('\0')); }

void Skip(std::string_view& rest, size_t count) {
  rest.remove_prefix(std::min(count, rest.size()));
}

}  // namespace

std::optional<int> FindCsaInteger(std::string_view header, std::string_view name) {
  if (!header.starts_with("SV10")) return std::nullopt;
  Skip(header, kPrefixBytes);
  while (header.size() >= kFieldBytes) {
    const bool wanted = UpToNul(header.substr(0, kNameBytes)) == name;
    size_t values = WordAt(header, kValueCountOffset);
    Skip(header, kFieldBytes);
    for (; values > 0 && header.size() >= kValuePrefixBytes; --values) {
      const size_t length = WordAt(header, kValueLengthOffset);
      Skip(header, kValuePrefixBytes);
      int value = 0;
      if (wanted && absl::SimpleAtoi(UpToNul(header.substr(0, length)), &value)) return value;
      Skip(header, (length + 3) / 4 * 4);
    }
  }
  return std::nullopt;
}

}  // namespace stillvox::client::dicom
