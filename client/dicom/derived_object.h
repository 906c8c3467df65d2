// Writes a result: its source's header, marked as derived, around new pixels.
#ifndef STILLVOX_CLIENT_DICOM_DERIVED_OBJECT_H_
#define STILLVOX_CLIENT_DICOM_DERIVED_OBJECT_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "client/dicom/instance.h"

namespace stillvox::client::dicom {

struct Derivation {
  std::string_view uid_seed;
  std::string_view series_uid;
  std::string uid;
  // What was done to each frame, in ASCII.
  std::vector<std::string_view> descriptions;
  std::span<const uint16_t> pixels;
  // Whether Bits Stored must grow to Bits Allocated.
  bool widen = false;
};

// The series number of a result.
int DerivedSeriesNumber(std::optional<int> source);

absl::Status WriteDerived(const Instance& source, const Derivation& derivation,
                          const std::string& path);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_DERIVED_OBJECT_H_
