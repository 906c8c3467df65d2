#include "client/formats/reorientation.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"

namespace stillvox::client {
namespace {

// In voxels. It lets the rounding of a float32 quaternion pass, and no shift by half a voxel.
constexpr double kTolerance = 0.25;

using Extents = std::array<uint64_t, 3>;

Extents SpaceOf(const ImageInfo& info) {
  Extents extents = {1, 1, 1};
  std::copy_n(info.extents.begin(), std::min<size_t>(info.extents.size(), 3), extents.begin());
  return extents;
}

// Whether each corner of the image lies where the map's does, and so every voxel between them.
bool Coincide(const Reorientation& way, const Affine& map, const Affine& image,
              const Extents& extents) {
  double voxel = INFINITY;
  for (size_t axis = 0; axis < 3; ++axis) {
    voxel = std::min(voxel, std::hypot(image[0][axis], image[1][axis], image[2][axis]));
  }
  for (size_t corner = 0; corner < 8; ++corner) {
    std::array<double, 3> apart = {};
    for (size_t world = 0; world < 3; ++world) {
      apart[world] = map[world][3] - image[world][3];
      for (size_t axis = 0; axis < 3; ++axis) {
        const auto last = static_cast<double>(extents[axis] - 1);
        const double index = (corner >> axis & 1) != 0 ? last : 0;
        apart[world] += map[world][way.order[axis]] * (way.flipped[axis] ? last - index : index) -
                        image[world][axis] * index;
      }
    }
    if (!(std::hypot(apart[0], apart[1], apart[2]) <= kTolerance * voxel)) return false;
  }
  return true;
}

}  // namespace

Shape Reorientation::Apply(const Shape& shape) const {
  const Extents extents = {shape.x, shape.y, shape.z};
  return {extents[order[0]], extents[order[1]], extents[order[2]], shape.channels, shape.frames};
}

std::vector<float> Reorientation::Apply(std::vector<float> values, const Shape& shape) const {
  if (*this == Reorientation()) return values;
  const Extents extents = {shape.x, shape.y, shape.z};
  const Extents strides = {1, shape.x, shape.x * shape.y};
  std::array<std::vector<uint64_t>, 3> offsets;
  for (size_t axis = 0; axis < 3; ++axis) {
    for (uint64_t i = 0; i < extents[order[axis]]; ++i) {
      offsets[axis].push_back(i * strides[order[axis]]);
    }
    if (flipped[axis]) std::ranges::reverse(offsets[axis]);
  }
  std::vector<float> turned;
  turned.reserve(values.size());
  while (turned.size() < values.size()) {
    const size_t volume = turned.size();
    for (const uint64_t z : offsets[2]) {
      for (const uint64_t y : offsets[1]) {
        for (const uint64_t x : offsets[0]) turned.push_back(values[volume + z + y + x]);
      }
    }
  }
  return turned;
}

Reorientation Reorientation::Inverse() const {
  Reorientation inverse;
  for (size_t axis = 0; axis < 3; ++axis) {
    inverse.order[order[axis]] = axis;
    inverse.flipped[order[axis]] = flipped[axis];
  }
  return inverse;
}

std::optional<Reorientation> FindReorientation(const ImageInfo& map, const ImageInfo& image) {
  const std::vector<Affine> theirs = map.Affines();
  const std::vector<Affine> ours = image.Affines();
  if (theirs.empty() || ours.empty()) return Reorientation();
  const Extents extents = SpaceOf(image);
  const Extents stored = SpaceOf(map);
  // Some tools give what they derive from an image its qform, and others its sform.
  for (const Affine& our : ours) {
    for (const Affine& their : theirs) {
      Reorientation way;
      do {
        const auto [x, y, z] = way.order;
        if (Extents{stored[x], stored[y], stored[z]} != extents) continue;
        for (int flips = 0; flips < 8; ++flips) {
          way.flipped = {(flips & 1) != 0, (flips & 2) != 0, (flips & 4) != 0};
          if (Coincide(way, their, our, extents)) return way;
        }
      } while (std::ranges::next_permutation(way.order).found);
    }
  }
  return std::nullopt;
}

std::string DescribeGrid(const ImageInfo& info) {
  std::string text = DescribeExtents(info.extents);
  const std::vector<Affine> affines = info.Affines();
  if (affines.empty()) return text;
  for (const char* lead = " with the affine ["; const auto& [x, y, z, origin] : affines[0]) {
    // Adding zero turns -0 into 0.
    absl::StrAppendFormat(&text, "%s%.5g %.5g %.5g %.5g", lead, x + 0.0, y + 0.0, z + 0.0,
                          origin + 0.0);
    lead = "; ";
  }
  return text + "]";
}

}  // namespace stillvox::client
