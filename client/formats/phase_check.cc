#include "client/formats/phase_check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <vector>

#include "client/formats/phase_range.h"

namespace stillvox::client {
namespace {

// A jump is judged with two more voxels on either side.
constexpr size_t kRun = 6;

// Lines along each axis from all over the image, with a NaN after each.
std::vector<float> SampleLines(const ArrayView& image) {
  const Encoding encoding = EncodingOf(image.type);
  const size_t voxel_bytes = encoding.VoxelSize();
  const size_t voxels = image.bytes.size() / voxel_bytes;
  const size_t budget = std::clamp(voxels / 16, size_t{1} << 14, size_t{1} << 17);
  std::vector<float> sample;
  size_t stride = 1;
  for (const size_t length : {image.shape.x, image.shape.y, image.shape.z}) {
    const size_t lines = voxels / length;
    const size_t wanted = std::max<size_t>(budget / length, 1);
    const size_t picks = length < kRun ? 0 : lines < 2 * wanted ? lines : wanted;
    for (size_t pick = 0; pick < picks; ++pick) {
      // Multiples of the golden ratio fall in step with no extent.
      const double share = std::fmod(static_cast<double>(pick) * (std::numbers::phi - 1), 1);
      const size_t line =
          picks == lines ? pick : static_cast<size_t>(share * static_cast<double>(lines));
      const size_t first = line / stride * stride * length + line % stride;
      for (size_t i = 0; i < length; ++i) {
        const std::byte* voxel = &image.bytes[(first + i * stride) * voxel_bytes];
        sample.push_back(static_cast<float>(LoadSample(encoding, voxel)));
      }
      sample.push_back(NAN);
    }
    stride *= length;
  }
  return sample;
}

// How many values lie in the lowest and the highest 2% of the range, short of its very ends.
struct Rims {
  Rims(std::span<const float> sample, const Extremes& range) {
    const double rim = 0.02 * range.span();
    for (const float value : sample) {
      bottom += value > range.lowest && value < range.lowest + rim ? 1 : 0;
      top += value < range.highest && value > range.highest - rim ? 1 : 0;
    }
  }

  // The two ends of a phase's range are one angle, so they are about as dense. A fitted map lies at
  // one end, and each of its wild values that reaches the other looks like a wrap and a wrap back.
  bool AreLopsided() const { return std::max(bottom, top) > 30 * (std::min(bottom, top) + 1); }

  int64_t bottom = 0;
  int64_t top = 0;
};

double Wrap(double turns) { return turns - std::rint(turns); }

// Takes the range for one turn, and looks at jumps of over half of it whose sides have a steady
// slope. In a phase the jump continues that slope. At an edge in anatomy it does not, and in
// uniform noise, such as the air of an MP2RAGE UNI image, it does so only by chance.
bool HasWraps(std::span<const float> sample, const Extremes& range, const Rims& rims,
              double roughest) {
  double wraps = 0;
  double chance = 0;
  double errors = 0;
  double allowance = 0;
  for (size_t start = 0; start + kRun <= sample.size(); ++start) {
    const std::span run = sample.subspan(start, kRun);
    // The lowest value may be a masked background's.
    if (!(std::abs(run[3] - run[2]) > range.span() / 2) || !std::ranges::all_of(run, [&](float v) {
          return v > range.lowest && v <= range.highest;
        })) {
      continue;
    }
    std::array<double, kRun - 1> steps = {};
    int jumps = 0;
    for (size_t i = 0; i < steps.size(); ++i) {
      const double step = (double{run[i + 1]} - run[i]) / range.span();
      jumps += std::abs(step) > 0.5 ? 1 : 0;
      steps[i] = Wrap(step);
    }
    if (jumps > 1 && rims.AreLopsided()) continue;
    const auto [first, before, across, after, last] = steps;
    const double bend = Wrap(after - before);
    const double slope = Wrap(before + bend / 2);
    const double roughness =
        std::max({std::abs(bend), std::abs(Wrap(before - first)), std::abs(Wrap(last - after))});
    if (roughness >= roughest || std::abs(slope) >= 0.35 || before == 0 || after == 0) continue;
    const double error = std::abs(Wrap(across - slope));
    const bool clipped = std::ranges::count(run.subspan(1, 4), range.highest) > 0;
    if (clipped || error > 0.3) {
      // Noise errs by over 0.3 of a turn twice as often as by under 0.1.
      chance += 0.5;
    } else if (error < 0.15) {
      wraps += error < 0.1 ? 1 : 0;
      errors += error;
      // Where noise alone carries a phase back and forth over the wrap, its larger steps do that.
      allowance += (jumps > 1 ? 2 : 1) * std::abs(bend) + 0.5 * std::abs(slope);
    }
  }
  // Six standard deviations above chance. The edge of a flat phantom also spans nearly the whole
  // range, but falls short of it by several times the noise, which the allowance measures.
  return wraps >= std::max({8.0, 1.5 * chance, chance + 6 * std::sqrt(1.5 * chance)}) &&
         errors <= allowance;
}

// 0 to 4095 is not among the ranges: magnitudes and UNI images fill it too.
bool FillsAPhasesRange(std::span<const float> sample, const Extremes& range, const Rims& rims) {
  const auto filled = [&](const PhaseRange& known) { return known.FilledBy(range, 0.996); };
  if (std::ranges::none_of(std::array{kRadians, kPositiveRadians, kSiemensRescaled, kMilliradians},
                           filled)) {
    return false;
  }
  // A signed map thins out towards its extremes, or piles up at them if it was clipped.
  return std::min(rims.bottom, rims.top) >= 20 &&
         rims.top > std::ranges::count(sample, range.highest);
}

}  // namespace

PhaseSign FindPhaseSign(const ArrayView& image) {
  if (image.type == VoxelType::kComplex64) return PhaseSign::kNone;
  const std::vector<float> sample = SampleLines(image);
  const Extremes range = Extremes::Of(sample);
  const Rims rims(sample, range);
  // The stricter limit finds a few clean wraps beside much noisy air, and the other noisy wraps.
  if (HasWraps(sample, range, rims, 0.04) || HasWraps(sample, range, rims, 0.12)) {
    return PhaseSign::kWraps;
  }
  return FillsAPhasesRange(sample, range, rims) ? PhaseSign::kRange : PhaseSign::kNone;
}

}  // namespace stillvox::client
