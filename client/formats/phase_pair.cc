#include "client/formats/phase_pair.h"

#include <cmath>
#include <utility>

namespace stillvox::client {

PhasePair::PhasePair(Polar input, const PhaseRange& range)
    : input_(std::move(input)), range_(range), voxels_(input_.phase.size()) {
  for (size_t i = 0; i < voxels_.size(); ++i) {
    const auto angle = static_cast<float>(input_.phase[i] * (kRadians.period / range.period));
    // Interpolation leaves a few negative magnitudes, which std::polar does not take.
    voxels_[i] = input_.magnitude[i] * std::complex(std::cos(angle), std::sin(angle));
  }
}

Polar PhasePair::Split(std::span<const std::complex<float>> result) const {
  const bool wrapped = range_.Holds(Extremes::Of(input_.phase));
  Polar output = input_;
  for (size_t i = 0; i < voxels_.size(); ++i) {
    const std::complex<double> before = voxels_[i];
    const std::complex<double> after = result[i];
    if (after == before || !std::isfinite(std::norm(before))) continue;
    output.magnitude[i] = std::copysign(std::abs(result[i]), input_.magnitude[i]);
    const std::complex<double> rotation = after * std::conj(before);
    if (rotation == 0.0) continue;
    const double phase = input_.phase[i] + std::arg(rotation) * (range_.period / kRadians.period);
    output.phase[i] = static_cast<float>(wrapped ? range_.Wrap(phase) : phase);
  }
  return output;
}

}  // namespace stillvox::client
