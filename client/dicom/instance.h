// What is kept of a file's header: enough to sort its slices and to find their pixels.
#ifndef STILLVOX_CLIENT_DICOM_INSTANCE_H_
#define STILLVOX_CLIENT_DICOM_INSTANCE_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "client/dicom/image_type.h"
#include "client/dicom/reason.h"
#include "client/dicom/vector.h"

class DcmFileFormat;

namespace stillvox::client::dicom {

struct Plane {
  Vector Normal() const { return Cross(along_row, along_column); }
  friend bool operator==(const Plane&, const Plane&) = default;

  Vector position = {};
  Vector along_row = {};
  Vector along_column = {};
  std::array<double, 2> spacing = {};  // Along a row, and along a column.
  int width = 0;
  int height = 0;
};

enum class Weighting { kNone, kDirectional, kIsotropic };

// One image: a classic file, a frame of an enhanced one, or a tile of a mosaic or grid.
struct Slice {
  int frame = 0;
  size_t first_pixel = 0;  // Among all of the file's.
  Plane plane;
  double nominal_spacing = 0;  // Spacing Between Slices.
  double thickness = 0;
  std::string stack_id;
  // Its place in a file that holds whole volumes, from 1. Zero in any other.
  int in_stack_position = 0;

  ImageType type;
  Weighting weighting = Weighting::kNone;
  double echo_time = 0;
  double time_point = 0;
  double acquisition_time = 0;  // Seconds since midnight.
  // Puts the images of one place and echo time in order.
  std::array<double, 13> order = {};

  // The true value is the stored one times the slope, plus the intercept.
  double slope = 1;
  double intercept = 0;
};

struct PixelFormat {
  size_t Count() const { return size_t{1} * rows * columns * frames; }
  // The range of a stored value of this many bits.
  int Lowest(int bits) const { return is_signed ? -(1 << (bits - 1)) : 0; }
  int Highest(int bits) const { return Lowest(bits) + (1 << bits) - 1; }
  // Pixels are held as 16 bits, with the sign extended.
  int Value(uint16_t pixel) const {
    const int sign = is_signed << 15;
    return (pixel ^ sign) - sign;
  }
  // The lowest and highest value.
  std::pair<int, int> Extremes(std::span<const uint16_t> pixels) const;

  int rows = 0;
  int columns = 0;
  int frames = 1;
  int bits_allocated = 0;
  int bits_stored = 0;
  int high_bit = 0;
  bool is_signed = false;
  // Whether a Real World Value Mapping ties the values to their range.
  bool mapped = false;
  bool lossy = false;
  std::optional<int> padding;
  // Where the pixels start in the file, if they are plain and little-endian.
  std::optional<int64_t> offset;
};

struct Instance {
  std::string path;
  std::string uid;
  std::string series_uid;
  std::string study_uid;
  std::string frame_of_reference;
  std::optional<int> series_number;
  std::string description;  // The series', in UTF-8 without control characters.
  std::optional<int> number;

  // If either is set, what follows means nothing.
  absl::Status damage;
  const Reason* left_out = nullptr;

  bool named_localiser = false;
  bool tiles_guessed = false;
  bool three_dimensional = false;  // A 3D acquisition that is not echo-planar.
  int protocol_slice = 0;          // Siemens's number for the first slice in the file.
  int announced_slices = 0;        // How many the series should have at least, or zero.
  PixelFormat format;
  std::vector<Slice> slices;
  // The parsed header, if there was room for it. Writing the result uses it up.
  mutable std::shared_ptr<DcmFileFormat> header;
};

// `room` is the number of parsed elements that may still be kept, and is lowered by this file's.
Instance ReadInstance(const std::string& path, std::atomic<int64_t>* room = nullptr);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_INSTANCE_H_
