#ifndef STILLVOX_CLIENT_DICOM_JPEG2000_H_
#define STILLVOX_CLIENT_DICOM_JPEG2000_H_

#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/status.h"

namespace stillvox::client::dicom {

// Whether these bytes start a code stream, or a JP2 file, which some encoders store instead.
bool StartsJpeg2000(std::string_view bytes);

// Decodes one grey frame of `columns` by `pixels.size() / columns`.
absl::Status DecodeJpeg2000(std::string_view bytes, size_t columns, std::span<uint16_t> pixels);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_JPEG2000_H_
