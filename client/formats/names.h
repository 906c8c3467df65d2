// What file names say about formats.
#ifndef STILLVOX_CLIENT_FORMATS_NAMES_H_
#define STILLVOX_CLIENT_FORMATS_NAMES_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace stillvox::client {

enum class Format { kNifti, kNiftiPair, kBart, kMif };

inline bool IsPair(Format format) {
  return format == Format::kNiftiPair || format == Format::kBart;
}

// The one or two files of an image. For a .nii or .mif file both paths are the same.
struct ImageFiles {
  Format format = Format::kNifti;
  std::string header;
  std::string voxels;
};

// `path` without .nii, .mif, .hdr, .img or .cfl, in either case and with or without .gz.
std::string_view WithoutExtension(std::string_view path);

// The file that holds the header of an image named by either half of a pair, or by their stem.
std::string FindHeader(const std::string& path);
// The other half of a pair, preferring the header's own case and compression.
std::string FindVoxels(const std::string& header, Format format);

// The files to write for `path`. If the source is BART, so is a .hdr name or a bare one.
absl::StatusOr<ImageFiles> NameOutput(const std::string& path, Format source);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_FORMATS_NAMES_H_
