#include "client/mrd/message.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "client/library/errors.h"

namespace stillvox::client::mrd {
namespace {

constexpr size_t kTextStartBytes = kIdBytes + 4;

absl::StatusOr<Encoding> EncodingOfDataType(uint16_t code) {
  using enum Scalar;
  constexpr Encoding kTypes[] = {{kUint16},  {kInt16},   {kUint32},        {kInt32},
                                 {kFloat32}, {kFloat64}, {kFloat32, true}, {kFloat64, true}};
  if (code < 1 || code > std::size(kTypes)) {
    return Invalid("a message has the data type ", code, "; MRD has 1 to 8");
  }
  return kTypes[code - 1];
}

std::string_view WithoutFinalNuls(std::string_view text) {
  return text.substr(0, text.find_last_not_of('\0') + 1);
}

std::string TextMessage(std::string_view text) {
  std::string message(kTextStartBytes, '\0');
  Store(MessageId::kText, message.data());
  Store<uint32_t>(text.size() + 1, &message[kIdBytes]);
  return message.append(text) + '\0';
}

absl::Status Append(ReadFunction read, uint64_t count, std::string& bytes) {
  const uint64_t size = bytes.size() + count;
  while (bytes.size() < size) {
    const size_t step = std::min<uint64_t>(size - bytes.size(), 1 << 20);
    bytes.resize(bytes.size() + step);
    ABSL_ASSIGN_OR_RETURN(const size_t got, read(std::span(bytes).last(step)));
    if (got < step) {
      return absl::DataLossError(absl::StrCat("the stream ends inside a message, after ",
                                              bytes.size() - step + got, " of ", size, " bytes"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> DataBytes(uint16_t data_type, const std::vector<uint64_t>& extents) {
  ABSL_ASSIGN_OR_RETURN(const Encoding encoding, EncodingOfDataType(data_type));
  uint64_t bytes = encoding.VoxelSize();
  for (const uint64_t extent : extents) {
    if (__builtin_mul_overflow(bytes, extent, &bytes) || bytes > uint64_t{1} << 56) {
      return Invalid("a message claims an impossible size: one of its extents is ", extent);
    }
  }
  return bytes;
}

absl::StatusOr<uint64_t> TextBytes(uint64_t claimed, std::string_view what) {
  if (claimed <= kMaxTextBytes) return claimed;
  return absl::ResourceExhaustedError(absl::StrCat("a message claims ", claimed, " bytes of ", what,
                                                   "; the limit is ", kMaxTextBytes));
}

// Appends the fixed part of the message to its id, and says how many bytes follow that.
absl::StatusOr<uint64_t> ReadFixedPart(ReadFunction read, std::string& bytes) {
  const auto u16 = [&](size_t offset) -> uint64_t {
    return Load<uint16_t>(&bytes[kIdBytes + offset]);
  };
  switch (IdOf(bytes)) {
    case MessageId::kClose:
      return 0;
    case MessageId::kConfigName:
      return 1024;
    case MessageId::kConfigText:
    case MessageId::kHeader:
    case MessageId::kText: {
      ABSL_RETURN_IF_ERROR(Append(read, 4, bytes));
      return TextBytes(Load<uint32_t>(&bytes[kIdBytes]), "text");
    }
    case MessageId::kAcquisition: {
      ABSL_RETURN_IF_ERROR(Append(read, 340, bytes));
      const uint64_t samples = u16(34);
      const uint64_t channels = u16(38);
      const uint64_t trajectory_axes = u16(176);
      return samples * (8 * channels + 4 * trajectory_axes);
    }
    case MessageId::kWaveform: {
      ABSL_RETURN_IF_ERROR(Append(read, 40, bytes));
      const uint64_t samples = u16(28);
      const uint64_t channels = u16(30);
      return 4 * samples * channels;
    }
    case MessageId::kArray: {
      ABSL_RETURN_IF_ERROR(Append(read, 6, bytes));
      std::vector<uint64_t> extents(u16(4));
      ABSL_RETURN_IF_ERROR(Append(read, 8 * extents.size(), bytes));
      for (size_t i = 0; i < extents.size(); ++i) {
        extents[i] = Load<uint64_t>(&bytes[kIdBytes + 6 + 8 * i]);
      }
      return DataBytes(u16(0), extents);
    }
    case MessageId::kImage: {
      ABSL_RETURN_IF_ERROR(Append(read, ImageMessage::kStartBytes - kIdBytes, bytes));
      const Shape shape = ImageMessage(bytes).shape();
      ABSL_ASSIGN_OR_RETURN(
          const uint64_t pixels,
          DataBytes(u16(ImageMessage::kDataType), {shape.x, shape.y, shape.z, shape.frames}));
      ABSL_ASSIGN_OR_RETURN(const uint64_t attributes,
                            TextBytes(Load<uint64_t>(&bytes[bytes.size() - 8]), "attributes"));
      return attributes + pixels;
    }
  }
  return Invalid("unknown message id ", static_cast<int>(IdOf(bytes)),
                 "; this port takes MRD version 1 streams");
}

}  // namespace

std::string_view TextOf(std::string_view message) {
  return WithoutFinalNuls(message.substr(kTextStartBytes));
}

std::string WarningMessage(std::string_view warning) {
  return TextMessage(absl::StrCat("WARNING Stillvox: ", warning));
}

std::string Farewell(const absl::Status& status) {
  std::string close(kIdBytes, '\0');
  Store(MessageId::kClose, close.data());
  if (status.ok()) return close;
  return TextMessage(absl::StrCat("ERROR Stillvox: ", status.message())) + close;
}

absl::StatusOr<std::optional<MessageStart>> ReadMessageStart(ReadFunction read) {
  MessageStart start{std::string(1, '\0')};
  ABSL_ASSIGN_OR_RETURN(const size_t got, read(start.bytes));
  if (got == 0) return std::nullopt;
  ABSL_RETURN_IF_ERROR(Append(read, kIdBytes - 1, start.bytes));
  ABSL_ASSIGN_OR_RETURN(start.remaining, ReadFixedPart(read, start.bytes));
  return start;
}

absl::StatusOr<std::string> ReadMessageRest(MessageStart start, ReadFunction read) {
  start.bytes.reserve(start.bytes.size() + start.remaining);
  ABSL_RETURN_IF_ERROR(Append(read, start.remaining, start.bytes));
  return std::move(start.bytes);
}

std::array<double, 3> ImageMessage::GetVector(Field field) const {
  std::array<double, 3> vector = {};
  for (size_t i = 0; i < 3; ++i) {
    const auto value = Load<float>(&bytes_[kIdBytes + field + 4 * i]);
    if (std::isfinite(value)) vector[i] = value;
  }
  return vector;
}

Shape ImageMessage::shape() const {
  return {Get(kMatrixSize, 0), Get(kMatrixSize, 1), Get(kMatrixSize, 2), 1, Get(kChannels)};
}

Encoding ImageMessage::encoding() const { return EncodingOfDataType(Get(kDataType)).value(); }

uint64_t ImageMessage::samples() const {
  const Shape extents = shape();
  return extents.x * extents.y * extents.z * extents.frames * (encoding().complex ? 2 : 1);
}

std::string_view ImageMessage::attributes() const {
  return WithoutFinalNuls(bytes_.substr(kStartBytes, AttributeBytes()));
}

std::string_view ImageMessage::pixels() const {
  return bytes_.substr(kStartBytes + AttributeBytes());
}

std::string ImageMessage::CopyWith(std::string_view attributes, size_t pixel_bytes) const {
  std::string message;
  message.reserve(kStartBytes + attributes.size() + pixel_bytes);
  message.append(bytes_.substr(0, kStartBytes)).append(attributes).append(pixel_bytes, '\0');
  Store<uint32_t>(attributes.size(), &message[kIdBytes + kAttributeLength]);
  Store<uint64_t>(attributes.size(), &message[kStartBytes - 8]);
  return message;
}

}  // namespace stillvox::client::mrd
