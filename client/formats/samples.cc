#include "client/formats/samples.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "client/formats/bytes.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

// Calls `function` with a zero of the scalar's C++ type.
template <typename Function>
auto WithType(Scalar scalar, const Function& function) {
  switch (scalar) {
    case Scalar::kUint8:
      return function(uint8_t{});
    case Scalar::kInt8:
      return function(int8_t{});
    case Scalar::kUint16:
      return function(uint16_t{});
    case Scalar::kInt16:
      return function(int16_t{});
    case Scalar::kUint32:
      return function(uint32_t{});
    case Scalar::kInt32:
      return function(int32_t{});
    case Scalar::kUint64:
      return function(uint64_t{});
    case Scalar::kInt64:
      return function(int64_t{});
    case Scalar::kFloat32:
      return function(float{});
    case Scalar::kFloat64:
      break;
  }
  return function(double{});
}

template <typename T>
T RoundAndClamp(double value, double low, double high) {
  if (std::isnan(value)) return 0;
  const double rounded = std::clamp(std::rint(value), low, high);
  // As a double, the largest 64-bit integer is one beyond its type.
  if (rounded >= static_cast<double>(std::numeric_limits<T>::max())) {
    return std::numeric_limits<T>::max();
  }
  return static_cast<T>(std::max(rounded, static_cast<double>(std::numeric_limits<T>::min())));
}

}  // namespace

std::pair<double, double> RangeOf(Scalar scalar) {
  return WithType(scalar, []<typename T>(T) -> std::pair<double, double> {
    if (!std::is_integral_v<T>) return {-INFINITY, INFINITY};
    return {std::numeric_limits<T>::lowest(), static_cast<double>(std::numeric_limits<T>::max())};
  });
}

size_t Encoding::SampleSize() const {
  return WithType(scalar, [](auto zero) { return sizeof(zero); });
}

VoxelType Encoding::WireType() const {
  if (complex) return VoxelType::kComplex64;
  if (!IsWireFormat() || scalar == Scalar::kFloat32) return VoxelType::kFloat32;
  return scalar == Scalar::kInt16 ? VoxelType::kInt16 : VoxelType::kUint16;
}

bool Encoding::IsWireFormat() const {
  const bool short_integer = !complex && (scalar == Scalar::kInt16 || scalar == Scalar::kUint16);
  return !big_endian && !Scaled() && (scalar == Scalar::kFloat32 || short_integer);
}

Encoding EncodingOf(VoxelType type) {
  if (type == VoxelType::kInt16) return {Scalar::kInt16};
  if (type == VoxelType::kUint16) return {Scalar::kUint16};
  return {Scalar::kFloat32, type == VoxelType::kComplex64};
}

double LoadSample(const Encoding& encoding, const void* stored) {
  return WithType(encoding.scalar, [&]<typename T>(T) {
    return static_cast<double>(Load<T>(stored, encoding.big_endian));
  });
}

void StoreSample(const Encoding& encoding, double value, void* stored) {
  WithType(encoding.scalar,
           [&]<typename T>(T) { Store(static_cast<T>(value), stored, encoding.big_endian); });
}

absl::Status DecodeSamples(const Encoding& encoding, const std::byte* stored,
                           std::span<float> values) {
  return WithType(encoding.scalar, [&, e = encoding]<typename T>(T) {
    const auto sample = [&](size_t i) {
      const auto value = static_cast<double>(Load<T>(stored + i * sizeof(T), e.big_endian));
      return e.Scaled() ? value * e.slope + e.intercept : value;
    };
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(sample(i));
    if (sizeof(T) < sizeof(double) && !e.Scaled()) return absl::OkStatus();
    for (size_t i = 0; i < values.size(); ++i) {
      if (std::isinf(values[i]) && std::isfinite(sample(i))) {
        return Invalid("a voxel is ", sample(i), ", beyond float32; scale the image down first");
      }
    }
    return absl::OkStatus();
  });
}

std::vector<float> ToFloats(const ArrayView& array) {
  const Encoding encoding = EncodingOf(array.type);
  std::vector<float> values(array.bytes.size() / encoding.SampleSize());
  // Every wire type fits float32.
  DecodeSamples(encoding, array.bytes.data(), values).IgnoreError();
  return values;
}

void EncodeSamples(const Encoding& encoding, std::span<const float> values, std::byte* stored,
                   double low, double high) {
  WithType(encoding.scalar, [&, e = encoding]<typename T>(T) {
    for (size_t i = 0; i < values.size(); ++i) {
      const double value = e.Scaled() ? (values[i] - e.intercept) / e.slope : values[i];
      if constexpr (std::is_integral_v<T>) {
        Store(RoundAndClamp<T>(value, low, high), stored + i * sizeof(T), e.big_endian);
      } else {
        Store(static_cast<T>(value), stored + i * sizeof(T), e.big_endian);
      }
    }
  });
}

}  // namespace stillvox::client
