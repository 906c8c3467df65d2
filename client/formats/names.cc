#include "client/formats/names.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

// "scan.NII.gz" is "scan", ".nii", upper case and ".gz". Without a known extension, all is stem.
struct Name {
  explicit Name(std::string_view path) : stem(path) {
    const size_t end = path.size() - (absl::EndsWithIgnoreCase(path, ".gz") ? 3 : 0);
    for (std::string_view known : {".nii", ".mif", ".hdr", ".img", ".cfl"}) {
      if (!absl::EndsWithIgnoreCase(path.substr(0, end), known)) continue;
      stem = path.substr(0, end - known.size());
      extension = known;
      upper = absl::ascii_isupper(path[end - 1]);
      gz = path.substr(end);
    }
  }

  std::string With(std::string_view other) const {
    return absl::StrCat(stem, upper ? absl::AsciiStrToUpper(other) : other, gz);
  }

  std::string_view stem;
  std::string_view extension;
  bool upper = false;
  std::string_view gz;
};

bool IsFile(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored) && !std::filesystem::is_directory(path, ignored);
}

// The name's sibling with another extension; if none exists, the one to ask for.
std::string FindSibling(const Name& name, std::string_view extension) {
  if (IsFile(name.With(extension))) return name.With(extension);
  for (const std::string& spelling : {std::string(extension), absl::AsciiStrToUpper(extension)}) {
    for (const char* gz : {"", ".gz", ".GZ"}) {
      std::string path = absl::StrCat(name.stem, spelling, gz);
      if (IsFile(path)) return path;
    }
  }
  return name.With(extension);
}

}  // namespace

std::string_view WithoutExtension(std::string_view path) { return Name(path).stem; }

std::string FindHeader(const std::string& path) {
  const Name name(path);
  if (name.extension == ".img" || name.extension == ".cfl") {
    return IsFile(path) ? FindSibling(name, ".hdr") : path;
  }
  if (!name.extension.empty() || IsFile(path)) return path;
  std::string header = FindSibling(name, ".hdr");
  return IsFile(header) ? header : path;
}

std::string FindVoxels(const std::string& header, Format format) {
  if (!IsPair(format)) return header;
  return FindSibling(Name(header), format == Format::kBart ? ".cfl" : ".img");
}

absl::StatusOr<ImageFiles> NameOutput(const std::string& path, Format source) {
  const Name name(path);
  if (name.extension == ".nii") return ImageFiles{Format::kNifti, path, path};
  if (name.extension == ".mif") return ImageFiles{Format::kMif, path, path};
  const bool bart =
      name.extension == ".cfl" || (name.extension != ".img" && source == Format::kBart);
  if (bart && name.gz.empty())
    return ImageFiles{Format::kBart, name.With(".hdr"), name.With(".cfl")};
  if (name.extension == ".hdr" || name.extension == ".img") {
    return ImageFiles{Format::kNiftiPair, name.With(".hdr"), name.With(".img")};
  }
  return Invalid(
      path,
      ": end the name with .nii, .nii.gz, .mif, .mif.gz, .hdr, .img or .cfl to choose a format");
}

}  // namespace stillvox::client
