// Messages of the MRD (ISMRMRD) version 1 streaming protocol.
#ifndef STILLVOX_CLIENT_MRD_MESSAGE_H_
#define STILLVOX_CLIENT_MRD_MESSAGE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/formats/bytes.h"
#include "client/formats/samples.h"

namespace stillvox::client::mrd {

enum class MessageId : uint16_t {
  kConfigName = 1,
  kConfigText = 2,
  kHeader = 3,
  kClose = 4,
  kText = 5,
  kAcquisition = 1008,
  kImage = 1022,
  kWaveform = 1026,
  kArray = 1030,
};

inline constexpr size_t kIdBytes = 2;
inline constexpr size_t kMaxTextBytes = size_t{4} << 20;

// A message is held as its bytes on the wire, id included, so that it can return unchanged.
inline MessageId IdOf(std::string_view message) { return Load<MessageId>(message.data()); }
// Of a config text, header or text message, without any final NULs.
std::string_view TextOf(std::string_view message);

std::string WarningMessage(std::string_view warning);
// The last bytes of a connection: an ERROR text unless the status is OK, and the close.
std::string Farewell(const absl::Status& status);

// Fills the span, or as much of it as the stream has left.
using ReadFunction = absl::FunctionRef<absl::StatusOr<size_t>(std::span<char>)>;

// The part of a message that says how long the rest is.
struct MessageStart {
  std::string bytes;
  uint64_t remaining = 0;
};

// Nothing if the stream has ended between messages.
absl::StatusOr<std::optional<MessageStart>> ReadMessageStart(ReadFunction read);
// The whole message. Memory is touched only as bytes arrive.
absl::StatusOr<std::string> ReadMessageRest(MessageStart start, ReadFunction read);

// Reads an image message. Only attributes() and pixels() need more than its MessageStart.
class ImageMessage {
 public:
  // Offsets in the image header.
  enum Field : size_t {
    kDataType = 2,
    kMatrixSize = 16,
    kFieldOfView = 22,
    kChannels = 34,
    kPosition = 36,
    kReadDirection = 48,
    kSliceDirection = 72,
    kAverage = 96,
    kSlice = 98,
    kContrast = 100,
    kPhase = 102,
    kRepetition = 104,
    kSet = 106,
    kImageType = 124,
    kImageIndex = 126,
    kSeriesIndex = 128,
    kAttributeLength = 194,
  };
  enum ImageType : uint16_t { kMagnitude = 1, kPhaseImage, kReal, kImaginary, kComplex };
  static constexpr uint16_t kFloatData = 5;
  // The id, the header and the attributes' length.
  static constexpr size_t kStartBytes = kIdBytes + 198 + 8;

  explicit ImageMessage(std::string_view bytes) : bytes_(bytes) {}

  uint16_t Get(Field field, size_t index = 0) const {
    return Load<uint16_t>(&bytes_[kIdBytes + field + 2 * index]);
  }
  // Zero in place of NaN and infinities.
  std::array<double, 3> GetVector(Field field) const;
  // Channels count as frames: each is denoised on its own.
  Shape shape() const;
  Encoding encoding() const;
  uint64_t samples() const;
  std::string_view attributes() const;
  std::string_view pixels() const;

  // This header with other attributes, and room for `pixel_bytes` of pixels after them.
  std::string CopyWith(std::string_view attributes, size_t pixel_bytes) const;
  static void Set(std::string& message, Field field, uint16_t value) {
    Store(value, &message[kIdBytes + field]);
  }

 private:
  uint64_t AttributeBytes() const { return Load<uint64_t>(&bytes_[kStartBytes - 8]); }

  std::string_view bytes_;
};

}  // namespace stillvox::client::mrd

#endif  // STILLVOX_CLIENT_MRD_MESSAGE_H_
