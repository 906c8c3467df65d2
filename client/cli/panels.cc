#include "client/cli/panels.h"

#include <cmath>

namespace stillvox::client {

std::array<Axis, 3> FindAxes(const Image& image, const std::vector<Affine>& affines) {
  const Shape& shape = image.voxels.shape;
  const auto [x, y, z] = std::array{static_cast<int64_t>(shape.x), static_cast<int64_t>(shape.y),
                                    static_cast<int64_t>(shape.z)};
  std::array<Axis, 3> stored = {{{x, 1}, {y, x}, {z, x * y}}};
  for (size_t i = 0; i < 3; ++i) {
    const double size = image.info.Spacing()[i];
    if (size > 1e-9 && size < 1e9) stored[i].millimetres = size;
  }
  if (affines.empty()) return stored;
  std::array<Axis, 3> best = stored;
  double best_fit = 0;
  std::array<size_t, 3> order = {0, 1, 2};
  do {
    double fit = 1;
    std::array<Axis, 3> axes;
    for (size_t world = 0; world < 3; ++world) {
      const double step = affines[0][world][order[world]];
      fit *= std::abs(step);
      axes[world] = stored[order[world]];
      axes[world].reversed = step < 0;
    }
    if (fit > best_fit) std::tie(best_fit, best) = std::pair(fit, axes);
  } while (std::ranges::next_permutation(order).found);
  return best;
}

double Quantile(std::vector<float> values, double fraction) {
  std::erase_if(values, [](float value) { return !std::isfinite(value); });
  if (values.empty()) return 0;
  const auto nth = values.begin() + std::lround(fraction * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, nth);
  return *nth;
}

void DrawPanel(Canvas& canvas, int left, int top, int width, int height, const Column& column,
               const std::array<Axis, 3>& axes, const Plane& plane) {
  for (int y = 0; y < height; ++y) {
    const int64_t row =
        axes[plane.through].Offset(0.5) + axes[plane.up].Offset(1 - (y + 0.5) / height);
    for (int x = 0; x < width; ++x) {
      const double value = column.values[row + axes[plane.across].Offset((x + 0.5) / width)];
      const double level = (value - column.black) / (column.white - column.black);
      canvas.Set(left + x, top + y, level > 0 ? std::lround(255 * std::min(level, 1.0)) : 0);
    }
  }
}

}  // namespace stillvox::client
