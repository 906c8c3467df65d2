#ifndef STILLVOX_CLIENT_CLI_BIDS_NAME_H_
#define STILLVOX_CLIENT_CLI_BIDS_NAME_H_

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace stillvox::client::bids {

// A file's name, such as "sub-01_echo-2_bold.nii.gz": entities, a suffix and an extension.
struct Name {
  // Labels may hold more than BIDS allows, as they do in datasets that nobody has validated.
  static std::optional<Name> Parse(std::string_view text);

  // Empty if there is no such entity.
  std::string Label(std::string_view key) const;
  Name Without(std::initializer_list<std::string_view> keys) const;
  // The name of this file's result.
  Name Denoised() const;
  bool IsDenoised() const;
  bool IsImage() const;
  // Whether every entity of this name is in the other, as inheritance asks.
  bool AppliesTo(const Name& other) const;

  // Without the extension.
  std::string Stem() const;

  std::vector<std::pair<std::string, std::string>> entities;
  std::string suffix;
  std::string extension;
};

bool HasImageExtension(std::string_view text);

}  // namespace stillvox::client::bids

#endif  // STILLVOX_CLIENT_CLI_BIDS_NAME_H_
