// Reads and writes a dataset's small files. Errors name the file.
#ifndef STILLVOX_CLIENT_CLI_BIDS_FILES_H_
#define STILLVOX_CLIENT_CLI_BIDS_FILES_H_

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "absl/status/statusor.h"
#include "client/cli/bids/dataset.h"

namespace stillvox::client::bids {

using Json = nlohmann::json;

// Fails unless the file holds an object.
absl::StatusOr<Json> ReadJson(const fs::path& path);
// The scan's sidecars, merged.
absl::StatusOr<Json> ReadMetadata(const fs::path& root, const Scan& scan);
// Null if there is no such key, or no object.
const Json& Field(const Json& object, const char* key);
// Empty for anything but a string.
std::string TextOf(const Json& value);
std::string FormatJson(const Json& value);

// Of the bytes as they are stored, in hexadecimal.
absl::StatusOr<std::string> ChecksumOfFile(const fs::path& path);
std::string ChecksumOfText(const std::string& text);

absl::Status CreateFolder(const fs::path& path);
// Replaces the file in one step, unless it already holds the text.
absl::Status UpdateFile(const fs::path& path, std::string text);

// Keeps the slashes.
std::string PercentEncode(const fs::path& path);

}  // namespace stillvox::client::bids

#endif  // STILLVOX_CLIENT_CLI_BIDS_FILES_H_
