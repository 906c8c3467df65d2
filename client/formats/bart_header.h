// The text half of a BART pair. The other half is complex64, first index fastest.
#ifndef STILLVOX_CLIENT_FORMATS_BART_HEADER_H_
#define STILLVOX_CLIENT_FORMATS_BART_HEADER_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace stillvox::client {

// The extents.
absl::StatusOr<std::vector<uint64_t>> ParseBartHeader(std::string_view text);
// With all of BART's axes, a blank signature, and a section for `provenance` unless it is empty.
std::string FormatBartHeader(std::vector<uint64_t> extents, std::string_view provenance);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_FORMATS_BART_HEADER_H_
