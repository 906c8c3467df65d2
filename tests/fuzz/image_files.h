// What the NIfTI, MRtrix and BART fuzz targets share.
#ifndef STILLVOX_TESTS_FUZZ_IMAGE_FILES_H_
#define STILLVOX_TESTS_FUZZ_IMAGE_FILES_H_

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string>
#include <string_view>

#include "client/formats/image.h"
#include "client/formats/signature.h"
#include "tests/support/temp_folder.h"

namespace stillvox::client {

inline void Require(bool condition) {
  if (!condition) std::abort();
}

inline std::string InFolder(std::string_view name) {
  static const testing::TempFolder folder;
  return folder.path() / name;
}

// Whatever is read from these files must be written as `output`, and then read back the same.
// `bytes` is the header's file, then "|||" and the voxels' file if there is one.
inline void ReadAndRewrite(std::string_view bytes, std::string_view voxels,
                           std::string_view output) {
  constexpr uint64_t kMemoryLimit = 1 << 20;
  const size_t cut = std::min(bytes.find("|||"), bytes.size());
  std::ofstream(InFolder("in.hdr")) << bytes.substr(0, cut);
  std::ofstream(InFolder(voxels)) << bytes.substr(std::min(cut + 3, bytes.size()));
  const absl::StatusOr<Image> image = ReadImage(InFolder("in.hdr"), kMemoryLimit);
  if (!image.ok()) return;
  image->info.Spacing();
  image->info.Affines();

  const std::vector<float> samples = ToFloats(image->voxels);
  const bool complex = image->voxels.type == VoxelType::kComplex64;
  const ArrayView floats{image->voxels.shape, complex ? VoxelType::kComplex64 : VoxelType::kFloat32,
                         std::as_bytes(std::span(samples))};
  const ImageFiles files = NameOutput(InFolder(output), image->info.files.format).value();
  OutputFiles as_stored;
  Require(WriteImage(files, image->info, floats, image->info.encoding, as_stored).ok() ||
          !image->info.nifti);
  OutputFiles written;
  if (!WriteImage(files, image->info, floats, {}, written).ok()) return Require(!image->info.nifti);
  Require(written.Commit().ok());

  const Image again = ReadImage(files.header, 4 * kMemoryLimit).value();
  Require(again.voxels.shape == floats.shape && IsReplaceable(files.header, files.voxels));
  Require(std::ranges::equal(ToFloats(again.voxels), samples,
                             [](float a, float b) { return a == b || (a != a && b != b); }));
  if (image->info.mif && again.info.mif) {
    Require(again.info.mif->Serialise({}) == image->info.mif->Serialise({}));
  }
  // Replacing a file would cost a sync.
  std::remove(files.header.c_str());
  std::remove(files.voxels.c_str());
}

}  // namespace stillvox::client

#endif  // STILLVOX_TESTS_FUZZ_IMAGE_FILES_H_
