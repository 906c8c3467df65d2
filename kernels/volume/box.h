// Sizes and places in a volume.
#ifndef STILLVOX_KERNELS_VOLUME_BOX_H_
#define STILLVOX_KERNELS_VOLUME_BOX_H_

#include <algorithm>
#include <cstdint>

namespace stillvox::kernels::volume {

// A size or position in voxels. In memory x varies fastest.
struct Extent {
  int64_t x = 0;
  int64_t y = 0;
  int64_t z = 0;

  // Unchecked: only for extents that have passed admission.
  constexpr int64_t voxels() const { return x * y * z; }

  friend constexpr bool operator==(const Extent&, const Extent&) = default;
};

inline constexpr int64_t Extent::* kAxes[] = {&Extent::x, &Extent::y, &Extent::z};

// A part of a volume. An array of a box has its voxels with no gaps between them.
struct Box {
  Extent origin;
  Extent extent;

  constexpr int64_t voxels() const { return extent.voxels(); }
  constexpr int64_t IndexOf(const Extent& at) const {
    return ((at.z - origin.z) * extent.y + at.y - origin.y) * extent.x + at.x - origin.x;
  }

  friend constexpr bool operator==(const Box&, const Box&) = default;
};

constexpr Box Intersection(const Box& a, const Box& b) {
  Box both;
  for (const auto axis : kAxes) {
    both.origin.*axis = std::max(a.origin.*axis, b.origin.*axis);
    const int64_t end = std::min(a.origin.*axis + a.extent.*axis, b.origin.*axis + b.extent.*axis);
    both.extent.*axis = std::max<int64_t>(end - both.origin.*axis, 0);
  }
  return both;
}

}  // namespace stillvox::kernels::volume

#endif  // STILLVOX_KERNELS_VOLUME_BOX_H_
