// Tells a result that is still as stillvox wrote it, and so can be made again, from every other
// file. Other programs copy headers, so the signature holds a hash of the header and the voxels.
#ifndef STILLVOX_CLIENT_FORMATS_SIGNATURE_H_
#define STILLVOX_CLIENT_FORMATS_SIGNATURE_H_

#include <string>
#include <string_view>

#include "client/formats/output_file.h"

namespace stillvox::client {

// A header holds this near its start, in a place that means nothing to other readers.
inline constexpr std::string_view kBlankSignature = "stillvox#-----";

// Fills in the header's blank signature.
std::string Sign(std::string header, const Contents& voxels = {});
// Adds a signature as a text chunk.
std::string SignPng(std::string png);

// Whether the file is absent or empty. A link whose target is missing is something: datasets use
// those for files not yet fetched.
bool HoldsNothing(const std::string& path);

// Whether writing these files would destroy nothing but such a result. For an image in one file,
// both paths are the same.
bool IsReplaceable(const std::string& header, const std::string& voxels);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_FORMATS_SIGNATURE_H_
