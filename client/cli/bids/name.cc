#include "client/cli/bids/name.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace stillvox::client::bids {

std::optional<Name> Name::Parse(std::string_view text) {
  std::vector<std::string_view> words = absl::StrSplit(text, '_');
  const std::string_view last = words.back();
  words.pop_back();
  const size_t dot = std::min(last.find('.'), last.size());
  Name name{{}, std::string(last.substr(0, dot)), std::string(last.substr(dot))};
  if (name.suffix.empty() || !std::ranges::all_of(name.suffix, absl::ascii_isalnum)) {
    return std::nullopt;
  }
  for (const std::string_view word : words) {
    const auto [key, label] =
        std::pair<std::string, std::string>(absl::StrSplit(word, absl::MaxSplits('-', 1)));
    if (key.empty() || label.empty() || !name.Label(key).empty()) return std::nullopt;
    name.entities.emplace_back(key, label);
  }
  return name;
}

std::string Name::Label(std::string_view key) const {
  for (const auto& entity : entities) {
    if (entity.first == key) return entity.second;
  }
  return "";
}

Name Name::Without(std::initializer_list<std::string_view> keys) const {
  Name name = *this;
  std::erase_if(name.entities,
                [&](const auto& entity) { return std::ranges::count(keys, entity.first) > 0; });
  return name;
}

Name Name::Denoised() const {
  // Sources that differ only in their description must not share a result.
  const std::string earlier = Label("desc");
  Name name = Without({"desc"});
  name.entities.emplace_back("desc", earlier.empty() ? "denoised" : earlier + "Denoised");
  absl::AsciiStrToLower(&name.extension);
  return name;
}

bool Name::IsDenoised() const {
  return Label("desc") == "denoised" || Label("desc").ends_with("Denoised");
}

bool Name::IsImage() const {
  return absl::EqualsIgnoreCase(extension, ".nii") || absl::EqualsIgnoreCase(extension, ".nii.gz");
}

bool Name::AppliesTo(const Name& other) const {
  return std::ranges::all_of(
      entities, [&](const auto& entity) { return other.Label(entity.first) == entity.second; });
}

std::string Name::Stem() const {
  std::string stem;
  for (const auto& [key, label] : entities) absl::StrAppend(&stem, key, "-", label, "_");
  return stem + suffix;
}

bool HasImageExtension(std::string_view text) {
  return absl::EndsWithIgnoreCase(text, ".nii") || absl::EndsWithIgnoreCase(text, ".nii.gz");
}

}  // namespace stillvox::client::bids
