#include "server/rpc/tokens.h"

#include <algorithm>
#include <cerrno>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace stillvox {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// Takes a time that depends on the length of `offered` alone.
bool Matches(std::string_view offered, std::string_view token) {
  size_t difference = offered.size() ^ token.size();
  for (size_t i = 0; i < offered.size(); ++i) {
    difference |= static_cast<unsigned char>(offered[i] ^ token[i % token.size()]);
  }
  return difference == 0;
}

}  // namespace

absl::Status Tokens::Reload() {
  if (file_.empty()) return absl::OkStatus();
  const auto invalid = [&](const auto&... words) {
    return absl::InvalidArgumentError(absl::StrCat("--token-file ", file_.string(), words...));
  };
  std::ifstream in(file_);
  // A flood of connections can cause this, and it says nothing about the file.
  if (!in && (errno == EMFILE || errno == ENFILE)) return invalid(" cannot be opened for now");
  absl::Status status = in ? absl::OkStatus() : invalid(" cannot be read, so no token is valid");
  std::vector<std::string> tokens;
  int number = 0;
  for (std::string line; std::getline(in, line);) {
    ++number;
    std::vector<std::string_view> words = absl::StrSplit(
        absl::StripPrefix(line, kByteOrderMark), absl::ByAsciiWhitespace(), absl::SkipEmpty());
    words.erase(std::ranges::find(words, '#', [](std::string_view word) { return word[0]; }),
                words.end());
    if (words.size() == 1 && std::ranges::all_of(words[0], absl::ascii_isgraph)) {
      tokens.emplace_back(words[0]);
    } else if (!words.empty()) {
      status.Update(invalid(" has a space or a character that is not ASCII in line ", number,
                            ", which therefore gives no token"));
    }
  }
  if (tokens.empty()) status.Update(invalid(" holds no token; write one on each line"));
  const std::lock_guard lock(mutex_);
  tokens_ = std::move(tokens);
  return status;
}

absl::Status Tokens::Check(std::optional<std::string_view> authorization) const {
  if (file_.empty()) return absl::OkStatus();
  constexpr std::string_view kScheme = "Bearer ";
  if (!authorization || !absl::StartsWithIgnoreCase(*authorization, kScheme)) {
    return absl::UnauthenticatedError(
        "this server needs a token; send the metadata 'authorization: Bearer TOKEN'");
  }
  const std::string_view offered =
      absl::StripAsciiWhitespace(authorization->substr(kScheme.size()));
  const std::lock_guard lock(mutex_);
  bool known = false;
  for (const std::string& token : tokens_) known |= Matches(offered, token);
  return known ? absl::OkStatus()
               : absl::UnauthenticatedError("the bearer token is not one that this server knows");
}

}  // namespace stillvox
