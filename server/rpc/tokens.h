#ifndef STILLVOX_SERVER_RPC_TOKENS_H_
#define STILLVOX_SERVER_RPC_TOKENS_H_

#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"

namespace stillvox {

// The bearer tokens that the server accepts. No message from here holds one. Thread-safe.
class Tokens {
 public:
  // With an empty path every client is accepted. Otherwise none is until Reload succeeds.
  explicit Tokens(std::filesystem::path file) : file_(std::move(file)) {}

  // Reads one token a line. A word that starts with '#' begins a comment. Even after an error only
  // the tokens of the file's good lines are accepted, so that no mistake keeps a revoked one valid.
  absl::Status Reload();

  // Takes the value of the `authorization` metadata.
  absl::Status Check(std::optional<std::string_view> authorization) const;

 private:
  const std::filesystem::path file_;
  mutable std::mutex mutex_;
  std::vector<std::string> tokens_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_RPC_TOKENS_H_
