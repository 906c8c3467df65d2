// Arrays of voxels as the client sends and receives them.
#ifndef STILLVOX_CLIENT_INCLUDE_STILLVOX_ARRAY_H_
#define STILLVOX_CLIENT_INCLUDE_STILLVOX_ARRAY_H_

#include <complex>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/status/statusor.h"

namespace stillvox::client {

enum class VoxelType { kInt16 = 1, kUint16, kFloat16, kFloat32, kComplex64 };

// The bytes in one voxel, or 0 for a value that is not a VoxelType.
size_t SizeOf(VoxelType type);
std::string_view NameOf(VoxelType type);

template <typename T>
constexpr VoxelType VoxelTypeOf() {
  if constexpr (std::is_same_v<T, int16_t>) {
    return VoxelType::kInt16;
  } else if constexpr (std::is_same_v<T, uint16_t>) {
    return VoxelType::kUint16;
  } else if constexpr (std::is_same_v<T, float>) {
    return VoxelType::kFloat32;
  } else {
    static_assert(std::is_same_v<T, std::complex<float>>, "not a voxel type");
    return VoxelType::kComplex64;
  }
}

// x varies fastest: the order of a C array indexed [frame][channel][z][y][x].
struct Shape {
  uint64_t x = 1;
  uint64_t y = 1;
  uint64_t z = 1;
  uint64_t channels = 1;  // Maps of the same anatomy.
  uint64_t frames = 1;    // Volumes in a series.

  friend bool operator==(const Shape&, const Shape&) = default;
};

// For example "256x256x180", with the channels and frames where they exceed 1.
std::string ToString(const Shape& shape);

// Fails if an extent is zero or the product overflows.
absl::StatusOr<size_t> ByteCount(const Shape& shape, VoxelType type);

// Packed voxels that somebody else owns.
struct ArrayView {
  Shape shape;
  VoxelType type = VoxelType::kFloat32;
  std::span<const std::byte> bytes;

  // The voxels, or an empty span if they are not of type T.
  template <typename T>
  std::span<const T> As() const {
    if (type != VoxelTypeOf<T>()) return {};
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
};

// Views a vector, array or span of int16_t, uint16_t, float or std::complex<float>.
template <std::ranges::contiguous_range Range>
  requires std::ranges::borrowed_range<Range>
ArrayView View(Range&& voxels, const Shape& shape) {
  return {shape, VoxelTypeOf<std::ranges::range_value_t<Range>>(),
          std::as_bytes(std::span(voxels))};
}

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_INCLUDE_STILLVOX_ARRAY_H_
