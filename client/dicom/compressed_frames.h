// Checks what DCMTK 3.7.0's decoders take on trust. Given damaged frames, they may read past their
// end, never return, or fill in pixels and report success.
#ifndef STILLVOX_CLIENT_DICOM_COMPRESSED_FRAMES_H_
#define STILLVOX_CLIENT_DICOM_COMPRESSED_FRAMES_H_

#include <string_view>

#include "client/dicom/instance.h"

namespace stillvox::client::dicom {

// Whether each segment lies within the frame and holds all of its pixels.
bool IsWholeRle(std::string_view frame, const PixelFormat& format);

// Whether the markers of a JPEG or JPEG-LS frame lead to a grey image of this size, and it has an
// end.
bool IsWholeJpeg(std::string_view frame, const PixelFormat& format);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_COMPRESSED_FRAMES_H_
