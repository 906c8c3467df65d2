#ifndef STILLVOX_CLIENT_FORMATS_PHASE_PAIR_H_
#define STILLVOX_CLIENT_FORMATS_PHASE_PAIR_H_

#include <complex>
#include <span>
#include <vector>

#include "client/formats/phase_range.h"

namespace stillvox::client {

struct Polar {
  std::vector<float> magnitude;
  std::vector<float> phase;
};

// A magnitude and its phase as one complex image.
class PhasePair {
 public:
  // The two are equally long.
  PhasePair(Polar input, const PhaseRange& range);

  const Polar& input() const { return input_; }
  const PhaseRange& range() const { return range_; }
  std::span<const std::complex<float>> voxels() const { return voxels_; }

  // The phase comes back in the input's units: within the range, unless the input was unwrapped
  // beyond it. A voxel that the result has not changed keeps the bits of both.
  Polar Split(std::span<const std::complex<float>> result) const;

 private:
  Polar input_;
  PhaseRange range_;
  std::vector<std::complex<float>> voxels_;
};

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_FORMATS_PHASE_PAIR_H_
