#ifndef STILLVOX_CLIENT_DICOM_LAYOUT_H_
#define STILLVOX_CLIENT_DICOM_LAYOUT_H_

#include <array>
#include <cstdint>

#include "client/dicom/stacks.h"
#include "stillvox/array.h"

namespace stillvox::client::dicom {

// Where a stack's pixels lie in the array that is denoised. A network's result depends a little on
// the order and direction of the axes, so they are those of the NIfTI file that dcm2niix makes.
struct Layout {
  static Layout Of(const Stack& stack);

  // The index of the first pixel of the stack's member `i`.
  int64_t Start(size_t i) const {
    return origin + static_cast<int64_t>(i % depth) * steps[2] +
           static_cast<int64_t>(i / depth * shape.x * shape.y * shape.z);
  }

  Shape shape;
  std::array<double, 3> spacing = {};
  size_t depth = 0;
  int64_t origin = 0;
  std::array<int64_t, 3> steps = {};  // To the next column, row and slice.
};

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_LAYOUT_H_
