#include "client/node/key.h"

#include <openssl/sha.h>

#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace stillvox::client::node {

uint64_t Hash(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest;
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  uint64_t hash = 0;
  for (int i = 0; i < 8; ++i) hash = hash << 8 | digest[i];
  return hash;
}

std::string Hex(uint64_t number) { return absl::StrCat(absl::Hex(number, absl::kZeroPad16)); }

std::optional<uint64_t> ParseHex(std::string_view text) {
  uint64_t number = 0;
  if (!absl::SimpleHexAtoi(text, &number) || Hex(number) != text) return std::nullopt;
  return number;
}

std::string Key::FileName() const { return absl::StrCat(Hex(series), "-", Hex(instance), ".dcm"); }

std::optional<Key> Key::FromFileName(std::string_view name) {
  if (name.size() < 33) return std::nullopt;
  const Key key = {ParseHex(name.substr(0, 16)).value_or(0),
                   ParseHex(name.substr(17, 16)).value_or(0)};
  if (key.FileName() != name) return std::nullopt;
  return key;
}

}  // namespace stillvox::client::node
