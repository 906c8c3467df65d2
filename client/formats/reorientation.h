// Brings a mask, map or phase that is stored in another orientation into its image's.
#ifndef STILLVOX_CLIENT_FORMATS_REORIENTATION_H_
#define STILLVOX_CLIENT_FORMATS_REORIENTATION_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/formats/image.h"

namespace stillvox::client {

// The image's axis i is the map's axis order[i], reversed if flipped[i]. By default, no change.
struct Reorientation {
  // The shape that the map has afterwards.
  Shape Apply(const Shape& shape) const;
  // `shape` is the one that `values` have now.
  std::vector<float> Apply(std::vector<float> values, const Shape& shape) const;
  Reorientation Inverse() const;

  friend bool operator==(const Reorientation&, const Reorientation&) = default;

  std::array<size_t, 3> order = {0, 1, 2};
  std::array<bool, 3> flipped = {};
};

// Nothing unless the two have their voxels in the same places. Where either has no geometry, their
// voxels are taken to be in the same order, and their extents are not compared.
std::optional<Reorientation> FindReorientation(const ImageInfo& map, const ImageInfo& image);

// For example "64x64x30 with the affine [3 0 0 -96; 0 3 0 -96; 0 0 4 -60]".
std::string DescribeGrid(const ImageInfo& info);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_FORMATS_REORIENTATION_H_
