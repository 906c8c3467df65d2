#ifndef STILLVOX_CLIENT_FORMATS_MIF_HEADER_H_
#define STILLVOX_CLIENT_FORMATS_MIF_HEADER_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/input_file.h"
#include "client/formats/nifti_header.h"
#include "client/formats/samples.h"
#include "client/formats/strides.h"

namespace stillvox::client {

// The text header of an MRtrix image. Its axes may be stored in any order and direction. In memory
// the three of space keep the order and direction that they are stored in, as they do when
// mrconvert writes NIfTI, and the others follow. Extents, spacing and affines are those in memory.
class MifHeader {
 public:
  static constexpr std::string_view kMagic = "mrtrix image";

  // Reads on from the magic, and stops at or before the voxels.
  static absl::StatusOr<MifHeader> Read(InputFile& file);
  // For an image from another format. `spacing` serves where there is no affine.
  static MifHeader Create(const std::optional<Affine>& affine, const std::array<double, 3>& spacing,
                          double frame_spacing);

  uint64_t voxel_offset() const { return voxel_offset_; }
  const Encoding& encoding() const { return encoding_; }
  // Whether eight voxels share a byte, the first in its highest bit. The encoding is then uint8.
  bool has_bits() const { return has_bits_; }
  std::vector<uint64_t> Extents() const;
  // Only for extents whose product fits in memory.
  std::vector<StridedAxis> Strides() const;
  // In millimetres; zero where unknown.
  std::array<double, 3> Spacing() const;
  // Along the fourth axis; zero if unknown.
  double FrameSpacing() const;
  Affine VoxelToWorld() const;
  // Whether the header's axes of space are those in memory. Keys such as PhaseEncodingDirection
  // refer to the header's.
  bool StoresSpaceInOrder() const;
  // Whether it has a table with a row for each volume: gradients or phase encodings.
  bool HasSchemes() const;

  // Takes these extents. If those after space are new, they are stored last, without the schemes.
  void Reshape(std::vector<uint64_t> extents);
  // After any lines that the key already has.
  void AddLine(std::string_view key, std::string_view value);
  // Everything that precedes such voxels. Its signature is blank.
  std::string Serialise(const Encoding& encoding) const;

 private:
  struct Axis {
    uint64_t extent = 1;
    double spacing = 1;
    size_t rank = 0;  // 0 for the axis that is stored fastest.
    bool reversed = false;
  };

  MifHeader() = default;

  absl::Status ParseAxes(std::string_view dim, std::string_view vox, std::string_view layout);
  absl::Status ParseEncoding(std::string_view datatype, std::string_view scaling);
  // For each axis in memory, the header's.
  std::vector<size_t> MemoryOrder() const;

  std::vector<Axis> axes_;  // At least three.
  // From millimetres along the axes to the scanner's coordinates.
  std::optional<Affine> transform_;
  Encoding encoding_;
  bool has_bits_ = false;
  uint64_t voxel_offset_ = 0;
  std::vector<std::string> other_lines_;
};

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_FORMATS_MIF_HEADER_H_
