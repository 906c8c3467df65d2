#ifndef STILLVOX_CLIENT_FORMATS_NIFTI_HEADER_H_
#define STILLVOX_CLIENT_FORMATS_NIFTI_HEADER_H_

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/input_file.h"
#include "client/formats/samples.h"

namespace stillvox::client {

// Row i, column j: how far world axis i (right, anterior, superior) moves with one voxel along axis
// j. The last column is the first voxel's place.
using Affine = std::array<std::array<double, 4>, 3>;

// A NIfTI-1 or NIfTI-2 header with its extensions. It keeps the file's own bytes, in their byte
// order, so whatever is not set here is written back exactly as it was.
class NiftiHeader {
 public:
  // The most bytes that Recognises() looks at, and the least that a header has.
  static constexpr size_t kPrefixBytes = 348;
  static bool Recognises(std::string_view prefix);

  // Reads on from `prefix`. If the voxels are in the same file, it stops at or before them.
  static absl::StatusOr<NiftiHeader> Read(std::string prefix, InputFile& file);
  // A header with no geometry, of the oldest version that can hold the extents.
  static NiftiHeader Blank(const std::vector<uint64_t>& extents);

  bool is_pair() const;
  bool big_endian() const { return big_endian_; }
  uint64_t voxel_offset() const;
  absl::StatusOr<std::vector<uint64_t>> Extents() const;
  absl::StatusOr<Encoding> VoxelEncoding() const;
  // In millimetres; zero where unknown.
  std::array<double, 3> Spacing() const;
  // The sform and then the qform, each if the file has it and it is finite and not all zero.
  std::vector<Affine> Affines() const;
  // Along the fourth axis, in the header's unit of time.
  double FrameSpacing() const;

  // Sets the sform, and the spacings. A frame spacing of zero is unknown.
  void SetGeometry(const Affine& affine, double frame_spacing);
  // For a map in other units than the image's: drops the display range and the intent.
  void ForgetMeaning();
  // As an extension, after those that it has.
  void AddComment(std::string_view text);
  // Everything that precedes such voxels in a .nii file, or the whole of a .hdr file. Its
  // signature is blank.
  absl::StatusOr<std::string> Serialise(const std::vector<uint64_t>& extents,
                                        const Encoding& encoding, bool pair) const;

  struct Field;

 private:
  NiftiHeader() = default;

  bool version2() const;
  double Get(const Field& field, size_t index = 0) const;
  void Set(const Field& field, double value, size_t index = 0);
  absl::Status ReadExtensions(InputFile& file);

  std::string bytes_;
  std::string extensions_;
  bool big_endian_ = false;
};

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_FORMATS_NIFTI_HEADER_H_
