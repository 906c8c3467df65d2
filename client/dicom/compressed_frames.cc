#include "client/dicom/compressed_frames.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

namespace stillvox::client::dicom {

bool IsWholeRle(std::string_view frame, const PixelFormat& format) {
  // The number of segments, and where each starts.
  std::array<uint32_t, 16> header;
  if (frame.size() < sizeof(header)) return false;
  std::memcpy(header.data(), frame.data(), sizeof(header));
  const uint32_t segments = format.bits_allocated / 8;
  if (header[0] != segments) return false;
  header[segments + 1] = frame.size();
  for (uint32_t i = 1; i <= segments; ++i) {
    if (header[i] < sizeof(header) || header[i + 1] > frame.size()) return false;
    size_t decoded = 0;
    for (size_t at = header[i]; at + 1 < header[i + 1];) {
      const int code = static_cast<uint8_t>(frame[at++]);
      const size_t literal = code < 128 ? std::min<size_t>(code + 1, header[i + 1] - at) : 0;
      decoded += code > 128 ? 257 - code : literal;
      at += code > 128 ? 1 : literal;
    }
    // Some encoders pad a segment with a run.
    const size_t pixels = format.Count() / format.frames;
    if (decoded < pixels || decoded > pixels + 1) return false;
  }
  return true;
}

bool IsWholeJpeg(std::string_view frame, const PixelFormat& format) {
  constexpr int kStartOfScan = 0xDA;
  constexpr size_t kFrameHeaderBytes = 11;
  const auto byte = [&](size_t at) { return static_cast<uint8_t>(frame[at]); };
  const auto word = [&](size_t at) { return byte(at) << 8 | byte(at + 1); };
  if (!frame.starts_with("\xFF\xD8")) return false;
  bool sized = false;
  for (size_t at = 2; at + 4 <= frame.size() && byte(at) == 0xFF;) {
    const int marker = byte(at + 1);
    if (marker == 0xFF) {
      ++at;
      continue;
    }
    const size_t length = word(at + 2);
    if (length < 2 || at + 2 + length > frame.size()) return false;
    if (marker == kStartOfScan) return sized && frame.find("\xFF\xD9", at) != frame.npos;
    if ((marker >= 0xC0 && marker <= 0xC3) || marker == 0xF7) {
      sized = length == kFrameHeaderBytes && byte(at + 4) <= format.bits_allocated &&
              word(at + 5) == format.rows && word(at + 7) == format.columns;
      if (!sized) return false;
    } else if (marker != 0xC4 && (marker < 0xDB || marker > 0xFE)) {
      // Not a table, a comment or an application's segment.
      return false;
    }
    at += 2 + length;
  }
  return false;
}

}  // namespace stillvox::client::dicom
