// Tells a phase image from others by its voxels. client/python/stillvox/_phase.py does the same.
#ifndef STILLVOX_CLIENT_FORMATS_PHASE_CHECK_H_
#define STILLVOX_CLIENT_FORMATS_PHASE_CHECK_H_

#include "stillvox/array.h"

namespace stillvox::client {

enum class PhaseSign {
  kNone,
  // Its values run smoothly out of one end of their range and in at the other, in any units.
  kWraps,
  // They fill a range that only phases have, up to both ends.
  kRange,
};

// Looks at up to about 400,000 voxels of any wire type but float16. A complex image is no phase.
PhaseSign FindPhaseSign(const ArrayView& image);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_FORMATS_PHASE_CHECK_H_
