// Conversion between the number types that files hold and float32.
#ifndef STILLVOX_CLIENT_FORMATS_SAMPLES_H_
#define STILLVOX_CLIENT_FORMATS_SAMPLES_H_

#include <cstddef>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "stillvox/array.h"

namespace stillvox::client {

enum class Scalar {
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kUint64,
  kInt64,
  kFloat32,
  kFloat64
};

// The lowest and highest integer of the type; infinities for a float type.
std::pair<double, double> RangeOf(Scalar scalar);

// How voxels are stored. A sample is one real number, so a complex voxel has two.
struct Encoding {
  Scalar scalar = Scalar::kFloat32;
  bool complex = false;
  bool big_endian = false;
  // A sample's value is what is stored times the slope, plus the intercept.
  double slope = 1;
  double intercept = 0;

  size_t SampleSize() const;
  size_t VoxelSize() const { return SampleSize() * (complex ? 2 : 1); }
  bool Scaled() const { return slope != 1 || intercept != 0; }
  // The type in which such voxels go to the server.
  VoxelType WireType() const;
  // Whether the stored bytes already are of that type.
  bool IsWireFormat() const;
};

// The encoding of any wire type but float16.
Encoding EncodingOf(VoxelType type);

// One stored number, unscaled. `value` must fit the type.
double LoadSample(const Encoding& encoding, const void* stored);
void StoreSample(const Encoding& encoding, double value, void* stored);

// Fills `values` from as many stored samples. Fails if a finite one is beyond float32.
absl::Status DecodeSamples(const Encoding& encoding, const std::byte* stored,
                           std::span<float> values);

// The samples of an array of any wire type but float16.
std::vector<float> ToFloats(const ArrayView& array);

// Integers are rounded, then clamped to their type and to [low, high]; NaN becomes 0.
void EncodeSamples(const Encoding& encoding, std::span<const float> values, std::byte* stored,
                   double low = -std::numeric_limits<double>::infinity(),
                   double high = std::numeric_limits<double>::infinity());

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_FORMATS_SAMPLES_H_
