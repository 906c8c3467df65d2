#include "client/cli/bids/files.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "client/cli/sidecars.h"
#include "client/library/errors.h"
#include "proto/checksum.h"

namespace stillvox::client::bids {
namespace {

// Copying and printing a value recurse.
constexpr int kMaxNesting = 64;
constexpr char kFetch[] = "fetch it first, as `datalad get` does";

bool NestsWithin(const Json& value, int levels) {
  if (!value.is_structured()) return true;
  return levels > 0 && std::all_of(value.begin(), value.end(), [&](const Json& inner) {
           return NestsWithin(inner, levels - 1);
         });
}

absl::Status CheckPresent(const fs::path& path) {
  std::error_code error;
  if (fs::is_regular_file(path, error)) return absl::OkStatus();
  if (std::error_code ignored; error && fs::is_symlink(path, ignored)) {
    return Invalid(path.string(), ": it is a link to a file that is not there; ", kFetch);
  }
  return Invalid(path.string(), ": cannot read it: ", error ? error.message() : "it is no file");
}

}  // namespace

absl::StatusOr<Json> ReadJson(const fs::path& path) {
  ABSL_RETURN_IF_ERROR(CheckPresent(path));
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadText(path));
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    return Invalid(path.string(), ": it is UTF-16; save it as UTF-8");
  }
  Json value;
  try {
    value = Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    return Invalid(path.string(), ": it is not valid JSON: ",
                   absl::CHexEscape(what.substr(what.find(' ') + 1).substr(0, 200)));
  }
  if (!value.is_object()) return Invalid(path.string(), ": it holds no JSON object");
  if (!NestsWithin(value, kMaxNesting)) {
    return Invalid(path.string(), ": it nests more than ", kMaxNesting, " levels deep");
  }
  return value;
}

absl::StatusOr<Json> ReadMetadata(const fs::path& root, const Scan& scan) {
  Json merged = Json::object();
  for (const fs::path& sidecar : scan.sidecars) {
    ABSL_ASSIGN_OR_RETURN(const Json own, ReadJson(root / sidecar));
    merged.update(own);
  }
  return merged;
}

const Json& Field(const Json& object, const char* key) {
  static const Json none;
  return object.contains(key) ? object[key] : none;
}

std::string TextOf(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

std::string FormatJson(const Json& value) {
  return value.dump(2, ' ', true, Json::error_handler_t::replace) + "\n";
}

absl::StatusOr<std::string> ChecksumOfFile(const fs::path& path) {
  ABSL_RETURN_IF_ERROR(CheckPresent(path));
  std::ifstream file(path, std::ios::binary);
  std::string block(size_t{256} << 10, '\0');
  Checksum checksum;
  for (bool first = true; file; first = false) {
    file.read(block.data(), std::ssize(block));
    if (first && block.starts_with("/annex/objects/")) {
      return Invalid(path.string(), ": it is git-annex's pointer to a file; ", kFetch);
    }
    checksum.Add(std::as_bytes(std::span(block).first(file.gcount())));
  }
  if (!file.eof()) return About(path.string(), absl::ErrnoToStatus(errno, "cannot read it"));
  return absl::StrFormat("%016x", checksum.value());
}

std::string ChecksumOfText(const std::string& text) {
  Checksum checksum;
  checksum.Add(std::as_bytes(std::span(text)));
  return absl::StrFormat("%016x", checksum.value());
}

absl::Status CreateFolder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) return Invalid(path.string(), ": cannot create the folder: ", error.message());
  return absl::OkStatus();
}

absl::Status UpdateFile(const fs::path& path, std::string text) {
  if (const absl::StatusOr<std::string> old = ReadText(path); old.ok() && *old == text) {
    return absl::OkStatus();
  }
  OutputFiles files;
  ABSL_RETURN_IF_ERROR(files.Add(path, Concatenate(std::move(text))));
  return files.Commit();
}

std::string PercentEncode(const fs::path& path) {
  std::string encoded;
  for (const char letter : path.native()) {
    if (absl::ascii_isalnum(letter) || std::string_view("/-_.~+").find(letter) != encoded.npos) {
      encoded += letter;
    } else {
      absl::StrAppendFormat(&encoded, "%%%02X", static_cast<uint8_t>(letter));
    }
  }
  return encoded;
}

}  // namespace stillvox::client::bids
