#include "client/library/packed_job.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

namespace stillvox::client {
namespace {

// With more runs than this, copying them one by one costs more than it saves.
constexpr size_t kLeastVoxelsPerRun = 32;

// A residual is left to the server: where the image is not finite it is a NaN whose bits depend on
// the device. So is any conversion that rounds.
bool IsKnownOutsideMask(VoxelType image, std::string_view name, VoxelType type) {
  if (name != "denoised") return name == "sigma" || name == "mask";
  const bool integers = image == VoxelType::kInt16 || image == VoxelType::kUint16;
  return type == image || (integers && type == VoxelType::kFloat32);
}

template <typename T>
T At(const std::byte* array, int64_t index) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

template <typename Integer>
void ToFloats(const std::byte* from, int64_t count, std::byte* to) {
  for (int64_t i = 0; i < count; ++i) {
    const float value = At<Integer>(from, i);
    std::memcpy(to + i * sizeof(float), &value, sizeof(float));
  }
}

template <typename Bits, Bits kExponent, int kParts>
uint32_t CountFullExponents(const std::byte* voxels, int64_t count) {
  // No stretch is longer than a volume, whose indices have 32 bits.
  uint32_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Bits first = At<Bits>(voxels, i * kParts) & kExponent;
    const Bits last = At<Bits>(voxels, i * kParts + kParts - 1) & kExponent;
    found += static_cast<uint32_t>(first == kExponent) | static_cast<uint32_t>(last == kExponent);
  }
  return found;
}

uint32_t CountNonFinite(VoxelType type, const std::byte* voxels, int64_t count) {
  switch (type) {
    case VoxelType::kFloat16:
      return CountFullExponents<uint16_t, 0x7c00, 1>(voxels, count);
    case VoxelType::kFloat32:
      return CountFullExponents<uint32_t, 0x7f800000, 1>(voxels, count);
    case VoxelType::kComplex64:
      return CountFullExponents<uint32_t, 0x7f800000, 2>(voxels, count);
    default:
      return 0;
  }
}

int64_t VolumeVoxels(const Shape& shape) {
  return static_cast<int64_t>(shape.x * shape.y * shape.z);
}

}  // namespace

std::unique_ptr<PackedJob> PackedJob::For(const Job& job) {
  const VoxelType type = job.image.type;
  const VoxelType usual = type == VoxelType::kComplex64 ? type : VoxelType::kFloat32;
  const auto is_known = [&](const OutputRequest& output) {
    return IsKnownOutsideMask(type, output.name, output.type.value_or(usual));
  };
  if (job.outputs.empty() ? !is_known({}) : !std::ranges::all_of(job.outputs, is_known)) {
    return nullptr;
  }
  std::vector<MaskRun> runs = FindMaskRuns(job.mask, job.mask.size() / kLeastVoxelsPerRun);
  return runs.empty() ? nullptr : std::make_unique<PackedJob>(job.image, std::move(runs));
}

PackedJob::PackedJob(const ArrayView& image, std::vector<MaskRun> runs)
    : image_(image), runs_(std::move(runs)), packing_(runs_, VolumeVoxels(image.shape)) {}

size_t PackedJob::PackedBytes(VoxelType type) const {
  return image_.shape.channels * image_.shape.frames * runs_.back().total * SizeOf(type);
}

bool PackedJob::CanMake(const Output& output) const {
  return output.shape == image_.shape && IsKnownOutsideMask(image_.type, output.name, output.type);
}

void PackedJob::PackImage(size_t offset, std::span<std::byte> to) const {
  const size_t voxel_bytes = SizeOf(image_.type);
  packing_.Pack(image_.bytes, voxel_bytes, offset / voxel_bytes, to);
}

std::span<std::byte> PackedJob::Landing(const JobArrays::Output& output, size_t offset,
                                        size_t size) const {
  const size_t voxel_bytes = SizeOf(output.type);
  return packing_.Landing(output.bytes, voxel_bytes, offset / voxel_bytes, size / voxel_bytes);
}

void PackedJob::Unpack(const JobArrays::Output& output, size_t offset, size_t size,
                       bool is_first_output) {
  const size_t voxel_bytes = SizeOf(output.type);
  const size_t image_voxel_bytes = SizeOf(image_.type);
  const bool is_image = output.name == "denoised";
  uint64_t non_finite = 0;
  const auto fill = [&](int64_t voxel, int64_t count) {
    const std::byte* from = &image_.bytes[voxel * image_voxel_bytes];
    std::byte* to = &output.bytes[voxel * voxel_bytes];
    if (!is_image) {
      std::memset(to, 0, count * voxel_bytes);
    } else if (output.type == image_.type) {
      std::memcpy(to, from, count * voxel_bytes);
    } else if (image_.type == VoxelType::kInt16) {
      ToFloats<int16_t>(from, count, to);
    } else {
      ToFloats<uint16_t>(from, count, to);
    }
    if (is_first_output) non_finite += CountNonFinite(image_.type, from, count);
  };
  packing_.Unpack(output.bytes, voxel_bytes, offset / voxel_bytes, size / voxel_bytes, fill);
  non_finite_voxels_ += non_finite;
}

}  // namespace stillvox::client
