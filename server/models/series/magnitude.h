// The mean and variance of a root sum of squares of noisy complex values (Koay and Basser, 2006).
#ifndef STILLVOX_SERVER_MODELS_SERIES_MAGNITUDE_H_
#define STILLVOX_SERVER_MODELS_SERIES_MAGNITUDE_H_

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "server/models/series/region.h"

namespace stillvox::series {

// Everything here is in units of each real part's sigma.
class MagnitudeNoise {
 public:
  MagnitudeNoise(int coils, c10::Device device) : coils_(coils), floor_(MeanOf(0)) {
    // The variance is a smooth function of floor / mean, from 1 at 0 to the floor's own at 1.
    struct Point {
      double ratio;
      double variance;
    };
    std::vector<Point> points = {{0, 1}};
    for (int i = kPoints; i >= 0; --i) {
      const double signal = floor_ * kLargestSignal * std::pow(static_cast<double>(i) / kPoints, 2);
      const double mean = MeanOf(signal);
      points.push_back({floor_ / mean, 2 * coils + signal * signal - mean * mean});
    }
    // Beyond 1 it goes on straight, so that a noisy mean at the floor gives no bias.
    std::vector<float> table(kEntries);
    for (size_t i = 0, next = 1; i < kEntries; ++i) {
      const double ratio = (static_cast<double>(i) + 0.5) / kEntriesPerUnit;
      while (next + 1 < points.size() && points[next].ratio < ratio) ++next;
      const auto& [a, b] = std::pair(points[next - 1], points[next]);
      table[i] = static_cast<float>(
          std::lerp(a.variance, b.variance, (ratio - a.ratio) / (b.ratio - a.ratio)));
    }
    table_ = at::tensor(at::ArrayRef(table), at::TensorOptions(at::kFloat)).to(device);
  }

  double floor() const { return floor_; }
  double least_variance() const { return 2 * coils_ - floor_ * floor_; }

  Tensor Variance(const Tensor& mean) const {
    const Tensor entry = mean.clamp_min(floor_ * kEntriesPerUnit / (kEntries - 1))
                             .reciprocal_()
                             .mul_(floor_ * kEntriesPerUnit);
    return table_.index_select(0, entry.to(at::kInt).flatten()).view(mean.sizes());
  }

  // The signal that has this mean, as a share of the mean.
  Tensor SignalShare(const Region& region, const Tensor& mean) const {
    const Tensor above = mean.clamp_min(floor_ / 2);
    const Tensor square = above.square();
    const Tensor power = (Variance(above) - 2 * coils_).add_(square);
    // The root would turn the least error in air into a visible signal.
    const Tensor around =
        region.Smooth(power.clamp_max(4 * floor_) * region.weights(), 4).maximum(power / 4);
    const Tensor is_signal = around.div_(0.25 * floor_).sub_(1).clamp_(0, 1);
    return power.clamp_min_(0).div_(square).sqrt_().mul_(is_signal);
  }

 private:
  static constexpr int kPoints = 96;
  static constexpr double kLargestSignal = 12;
  static constexpr size_t kEntries = 6144;
  static constexpr double kEntriesPerUnit = 4096;

  // The square is a Poisson mixture of central chi-squares.
  double MeanOf(double signal) const {
    const double rate = signal * signal / 2;
    const auto reach = static_cast<int>(8 * std::sqrt(rate)) + (rate > 0 ? 12 : 0);
    const int first = std::max(static_cast<int>(rate) - reach, 0);
    int sign = 0;
    double chi = std::numbers::sqrt2 *
                 std::exp(lgamma_r(coils_ + first + 0.5, &sign) - lgamma_r(coils_ + first, &sign));
    double weight = 1;
    double sum = 0;
    double total = 0;
    for (int j = first; j <= static_cast<int>(rate) + reach; ++j) {
      sum += weight * chi;
      total += weight;
      chi *= (coils_ + j + 0.5) / (coils_ + j);
      weight *= rate / (j + 1);
    }
    return sum / total;
  }

  int coils_;
  double floor_;
  Tensor table_;
};

}  // namespace stillvox::series

#endif  // STILLVOX_SERVER_MODELS_SERIES_MAGNITUDE_H_
