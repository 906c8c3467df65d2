#include "server/volume/voxels.h"

#include <algorithm>
#include <cstring>

#include "kernels/common/cpu_scalar.h"

namespace stillvox {
namespace {

template <typename Bits>
Bits BitsAt(const std::byte* words, int64_t index) {
  Bits bits;
  std::memcpy(&bits, words + index * sizeof(Bits), sizeof(Bits));
  return bits;
}

// No loop here stops early, so that all of them vectorise.
template <typename Bits>
Bits Largest(const std::byte* words, int64_t count) {
  Bits largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, BitsAt<Bits>(words, i));
  return largest;
}

// Read as unsigned integers, IEEE numbers rise from zero to infinity, then NaN, and then the same
// again with the sign.
template <typename Bits, Bits kInfinity, int kParts>
Survey SurveyFloats(const std::byte* voxels, int64_t count) {
  constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
  if (Largest<Bits>(voxels, count * kParts) < kInfinity) return {};
  int negative = 0;
  int non_finite = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Bits first = BitsAt<Bits>(voxels, i * kParts);
    const Bits last = BitsAt<Bits>(voxels, i * kParts + kParts - 1);
    negative |= static_cast<int>(first > kSign) & static_cast<int>(first < (kSign | kInfinity));
    non_finite += static_cast<int>((first & kInfinity) == kInfinity) |
                  static_cast<int>((last & kInfinity) == kInfinity);
  }
  return {kParts == 1 && negative != 0, non_finite};
}

STILLVOX_CPU_CLONES Survey SurveyBlock(VoxelType type, const std::byte* voxels, int64_t count) {
  switch (type) {
    case VoxelType::kInt16:
      return {.negative = Largest<uint16_t>(voxels, count) > INT16_MAX};
    case VoxelType::kFloat16:
      return SurveyFloats<uint16_t, 0x7c00, 1>(voxels, count);
    case VoxelType::kFloat32:
      return SurveyFloats<uint32_t, 0x7f800000, 1>(voxels, count);
    case VoxelType::kComplex64:
      return SurveyFloats<uint32_t, 0x7f800000, 2>(voxels, count);
    default:
      return {};
  }
}

}  // namespace

Survey SurveyVoxels(VoxelType type, const std::byte* voxels, int64_t count) {
  // A block that needs a second look is still in the first cache.
  constexpr int64_t kBlock = 4096;
  Survey all;
  for (int64_t at = 0; at < count; at += kBlock) {
    const Survey block =
        SurveyBlock(type, voxels + at * VoxelBytes(type), std::min(kBlock, count - at));
    all.negative |= block.negative;
    all.non_finite += block.non_finite;
  }
  return all;
}

bool AllFinite(std::span<const float> values) {
  const std::byte* bytes = std::as_bytes(values).data();
  return SurveyVoxels(VoxelType::kFloat32, bytes, std::ssize(values)).non_finite == 0;
}

}  // namespace stillvox
