#include "client/dicom/layout.h"

#include <algorithm>
#include <span>
#include <tuple>

namespace stillvox::client::dicom {
namespace {

// For each axis of the array, the stack's axis that it follows, and whether backwards.
struct Axes {
  std::array<int, 3> source = {0, 1, 2};
  std::array<bool, 3> reversed = {};
};

// The axes nearest to right, anterior and superior, from the corner that is nearest to the left,
// posterior and inferior corner of the box around the stack.
Axes Anatomical(const Plane& plane, const std::array<int64_t, 3>& extents,
                const std::array<double, 3>& spacing) {
  std::array<Vector, 3> steps = {plane.along_row, plane.along_column, plane.Normal()};
  Vector box = {};
  for (int i = 0; i < 3; ++i) {
    // DICOM's axes point left, posterior and superior.
    steps[i] = AddScaled({}, spacing[i], {-steps[i][0], -steps[i][1], steps[i][2]});
    for (int axis = 0; axis < 3; ++axis)
      box[axis] += std::min(0.0, (extents[i] - 1) * steps[i][axis]);
  }
  // The edges are perpendicular, so each decides alone which of its ends is nearer.
  std::array<bool, 3> backwards;
  for (int i = 0; i < 3; ++i) {
    backwards[i] = 2 * Dot(box, steps[i]) > (extents[i] - 1) * Dot(steps[i], steps[i]);
  }
  Axes best;
  double best_fit = 0;
  std::array<int, 3> source = {0, 1, 2};
  do {
    Axes axes{source};
    double fit = 0;
    for (int axis = 0; axis < 3; ++axis) {
      axes.reversed[axis] = backwards[source[axis]];
      fit += steps[source[axis]][axis] * (axes.reversed[axis] ? -1 : 1);
    }
    if (fit > best_fit) std::tie(best, best_fit) = std::pair(axes, fit);
  } while (std::ranges::next_permutation(source).found);
  return best;
}

// Rows run upwards. Slices follow the normal, but run against their numbers where Siemens's first
// image is not one of its protocol's first two slices.
Axes AsAcquired(const Stack& stack) {
  const std::span volume = std::span(stack.members).first(stack.depth);
  const auto first = std::ranges::min_element(
      volume, {}, [](const Member& member) { return member.instance->number; });
  const bool against =
      first->instance->protocol_slice > 1 && first - volume.begin() < std::ssize(volume) / 2;
  return {{0, 1, 2}, {false, true, against}};
}

bool HasOneVolumePerEcho(const Stack& stack) {
  return stack.volumes() == 1 || !SameEcho(stack.first(), *stack.members[stack.depth].slice);
}

}  // namespace

Layout Layout::Of(const Stack& stack) {
  const Plane& plane = stack.first().plane;
  const std::array<int64_t, 3> extents = {plane.width, plane.height,
                                          static_cast<int64_t>(stack.depth)};
  const std::array<double, 3> spacing = {plane.spacing[0], plane.spacing[1], stack.spacing};
  const bool anatomical =
      stack.members[0].instance->three_dimensional && stack.depth > 1 && HasOneVolumePerEcho(stack);
  const Axes axes = anatomical ? Anatomical(plane, extents, spacing) : AsAcquired(stack);

  Layout layout{.depth = stack.depth};
  std::array<uint64_t, 3> sizes;
  int64_t stride = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const int source = axes.source[axis];
    sizes[axis] = extents[source];
    layout.spacing[axis] = spacing[source];
    layout.steps[source] = axes.reversed[axis] ? -stride : stride;
    if (axes.reversed[axis]) layout.origin += (extents[source] - 1) * stride;
    stride *= extents[source];
  }
  layout.shape = {sizes[0], sizes[1], sizes[2], 1, stack.volumes()};
  return layout;
}

}  // namespace stillvox::client::dicom
