#ifndef STILLVOX_CLIENT_DICOM_PIXELS_H_
#define STILLVOX_CLIENT_DICOM_PIXELS_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "client/dicom/instance.h"

namespace stillvox::client::dicom {

// The stored values of all frames, for PixelFormat::Value(). Errors name the file.
absl::StatusOr<std::vector<uint16_t>> ReadPixels(const Instance& instance);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_PIXELS_H_
