// Stores float values as integers without losing the image in silence.
#ifndef STILLVOX_CLIENT_FORMATS_INTEGER_FIT_H_
#define STILLVOX_CLIENT_FORMATS_INTEGER_FIT_H_

#include <cstdint>
#include <span>

#include "client/formats/samples.h"

namespace stillvox::client {

// 1 if the integer type holds the values as they are, and otherwise the slope that spreads them
// over its range. Zero stays zero, and a few wild values are left to be clamped. `tolerance` is the
// largest step between stored values that does no harm, or 0 if that is not known.
double ChooseSlope(Scalar type, std::span<const float> values, double tolerance);

// The values that an encoding cannot hold. A float type holds all.
struct Losses {
  int64_t clamped = 0;
  int64_t nan = 0;
};
Losses CountLosses(const Encoding& encoding, std::span<const float> values);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_FORMATS_INTEGER_FIT_H_
