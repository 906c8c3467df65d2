// The units of a phase image.
#ifndef STILLVOX_CLIENT_FORMATS_PHASE_RANGE_H_
#define STILLVOX_CLIENT_FORMATS_PHASE_RANGE_H_

#include <numbers>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "client/formats/samples.h"

namespace stillvox::client {

// Of the finite values.
struct Extremes {
  static Extremes Of(std::span<const float> values);
  double span() const { return highest - lowest; }

  double lowest = 0;
  double highest = 0;
};

// One turn: `low + period` is the same angle as `low`. Which value stands for an angle of zero does
// not matter, since a constant phase makes no difference to noise.
struct PhaseRange {
  // But for rounding.
  bool Holds(const Extremes& values) const;
  bool FilledBy(const Extremes& values, double share) const {
    return Holds(values) && values.span() >= share * period;
  }
  // The same angle, from `low` to `top`.
  double Wrap(double value) const;
  // For example "-4096 to 4096".
  std::string ToString() const;

  double low = 0;
  double period = 0;
  // The highest value that the scanner stores.
  double top = low + period;
};

inline constexpr PhaseRange kRadians{-std::numbers::pi, 2 * std::numbers::pi};
inline constexpr PhaseRange kPositiveRadians{0, 2 * std::numbers::pi};
// GE's integers, and Philips's after their rescale slope.
inline constexpr PhaseRange kMilliradians{-1000 * std::numbers::pi, 2000 * std::numbers::pi};
// As Siemens and Philips store them, and as Siemens's are after their rescale slope.
inline constexpr PhaseRange kTwelveBits{0, 4096, 4095};
inline constexpr PhaseRange kSiemensRescaled{-4096, 8192, 4094};

struct FoundPhaseRange {
  PhaseRange range;
  // The image neither fills a known range nor wraps, and this is only the likeliest that holds it.
  bool ambiguous = false;
};

// From real voxels, and the scaling that their file stored them with. Fails if there is no likely
// range.
absl::StatusOr<FoundPhaseRange> FindPhaseRange(const ArrayView& phase, const Encoding& stored);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_FORMATS_PHASE_RANGE_H_
