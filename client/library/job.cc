#include "stillvox/job.h"

#include "absl/strings/str_cat.h"

namespace stillvox::client {

size_t SizeOf(VoxelType type) {
  switch (type) {
    case VoxelType::kInt16:
    case VoxelType::kUint16:
    case VoxelType::kFloat16:
      return 2;
    case VoxelType::kFloat32:
      return 4;
    case VoxelType::kComplex64:
      return 8;
  }
  return 0;
}

std::string_view NameOf(VoxelType type) {
  switch (type) {
    case VoxelType::kInt16:
      return "int16";
    case VoxelType::kUint16:
      return "uint16";
    case VoxelType::kFloat16:
      return "float16";
    case VoxelType::kFloat32:
      return "float32";
    case VoxelType::kComplex64:
      return "complex64";
  }
  return "unknown";
}

std::string ToString(const Shape& shape) {
  std::string text = absl::StrCat(shape.x, "x", shape.y, "x", shape.z);
  if (shape.channels != 1) absl::StrAppend(&text, ", ", shape.channels, " channels");
  if (shape.frames != 1) absl::StrAppend(&text, ", ", shape.frames, " frames");
  return text;
}

absl::StatusOr<size_t> ByteCount(const Shape& shape, VoxelType type) {
  auto bytes = static_cast<ptrdiff_t>(SizeOf(type));
  if (bytes == 0) {
    return absl::InvalidArgumentError(absl::StrCat("unknown voxel type ", static_cast<int>(type)));
  }
  for (uint64_t extent : {shape.x, shape.y, shape.z, shape.channels, shape.frames}) {
    if (extent == 0 || __builtin_mul_overflow(bytes, extent, &bytes)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the shape ", ToString(shape), extent == 0 ? " has a zero extent" : " is too large"));
    }
  }
  return static_cast<size_t>(bytes);
}

double Progress::Fraction() const {
  const auto part = [](uint64_t done, uint64_t all) {
    return all == 0 ? 0.0 : static_cast<double>(done) / static_cast<double>(all);
  };
  return (part(bytes_sent, bytes_to_send) + 8 * part(tiles_done, tiles) +
          part(bytes_received, bytes_to_receive)) /
         10;
}

const Output* Result::Find(std::string_view name) const {
  for (const Output& output : outputs) {
    if (output.name == name) return &output;
  }
  return nullptr;
}

}  // namespace stillvox::client
