#include "client/formats/phase_range.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "client/formats/phase_check.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

constexpr PhaseRange kKnownRanges[] = {kRadians,         kPositiveRadians, kSiemensRescaled,
                                       kMilliradians,    kTwelveBits,      {-2048, 4096, 2047},
                                       {-180, 360},      {0, 360},         {-32768, 65536, 32767},
                                       {0, 65536, 65535}};

}  // namespace

Extremes Extremes::Of(std::span<const float> values) {
  Extremes found{INFINITY, -INFINITY};
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    found = {std::min(found.lowest, value), std::max(found.highest, value)};
  }
  return found.lowest <= found.highest ? found : Extremes();
}

bool PhaseRange::Holds(const Extremes& values) const {
  const double slack = 1e-3 * period;
  return values.lowest >= low - slack && values.highest <= low + period + slack;
}

double PhaseRange::Wrap(double value) const {
  value -= period * std::floor((value - low) / period);
  return value > (top + low + period) / 2 ? low : std::min(value, top);
}

std::string PhaseRange::ToString() const { return absl::StrCat(low, " to ", low + period); }

absl::StatusOr<FoundPhaseRange> FindPhaseRange(const ArrayView& phase, const Encoding& stored) {
  const std::vector<float> values = ToFloats(phase);
  const Extremes extremes = Extremes::Of(values);
  // Some converters give a phase its magnitude's slope, and only the stored values make sense.
  const bool scaled = stored.Scaled() && stored.slope > 0;
  const auto as_stored = [&](const PhaseRange& range) {
    return PhaseRange{stored.slope * range.low + stored.intercept, stored.slope * range.period,
                      stored.slope * range.top + stored.intercept};
  };
  constexpr double kFull = 0.98;
  for (const PhaseRange& known : kKnownRanges) {
    if (known.FilledBy(extremes, kFull)) return FoundPhaseRange{known};
  }
  for (const PhaseRange& known : kKnownRanges) {
    if (scaled && as_stored(known).FilledBy(extremes, kFull)) {
      return FoundPhaseRange{as_stored(known)};
    }
  }
  // A wrap goes from one end of the turn to the other.
  if (FindPhaseSign(phase) == PhaseSign::kWraps) {
    return FoundPhaseRange{{extremes.lowest, extremes.span()}};
  }

  std::vector likely = {kRadians, kPositiveRadians};
  if (extremes.span() > kRadians.period &&
      std::ranges::all_of(values, [](float v) { return v == std::rint(v) || std::isnan(v); })) {
    likely = {kTwelveBits, kSiemensRescaled};
  } else if (scaled) {
    // No scan's phase is flat to a tenth of a radian.
    likely.insert(extremes.span() < 0.1 ? likely.begin() : likely.end(),
                  {as_stored(kRadians), as_stored(kPositiveRadians)});
  }
  for (const PhaseRange& range : likely) {
    if (range.Holds(extremes)) return FoundPhaseRange{range, true};
  }
  return Invalid("it spans ", extremes.lowest, " to ", extremes.highest,
                 " and has no wraps, so its units are ambiguous");
}

}  // namespace stillvox::client
