// The names by which the spool and the log know things. They are hashes, so that no text from the
// network reaches a path, and no UID a log.
#ifndef STILLVOX_CLIENT_NODE_KEY_H_
#define STILLVOX_CLIENT_NODE_KEY_H_

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace stillvox::client::node {

// The first eight bytes of SHA-256.
uint64_t Hash(std::string_view text);

// Sixteen digits.
std::string Hex(uint64_t number);
std::optional<uint64_t> ParseHex(std::string_view text);

// A received instance, and equally the result that is made from it.
struct Key {
  static std::optional<Key> FromFileName(std::string_view name);
  std::string FileName() const;
  auto operator<=>(const Key&) const = default;

  uint64_t series = 0;
  uint64_t instance = 0;
};

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_KEY_H_
