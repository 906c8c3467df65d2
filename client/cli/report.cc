#include "client/cli/report.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "absl/strings/str_format.h"
#include "client/cli/canvas.h"
#include "client/cli/series_maps.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

constexpr int kPanel = 384;
constexpr int kGap = 8;
constexpr int kLine = Canvas::kLetterHeight + 6;

// One direction of the picture: right, anterior or superior if the file says which is which.
struct Axis {
  int64_t extent = 1;
  int64_t stride = 1;
  double millimetres = 1;
  bool reversed = false;

  double Length() const { return static_cast<double>(extent) * millimetres; }
  // Of the voxel at `fraction` of the way along.
  int64_t Offset(double fraction) const {
    const int64_t i =
        std::min(static_cast<int64_t>(fraction * static_cast<double>(extent)), extent - 1);
    return (reversed ? extent - 1 - i : i) * stride;
  }
};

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

struct Column {
  const char* title;
  const std::vector<float>& values;
  double black;
  double white;
};

struct Plane {
  size_t across;
  size_t up;
  size_t through;
  const char* name;
  const char* unoriented_name;
};

constexpr Plane kPlanes[] = {{0, 1, 2, "axial, R on the right", "x right, y up"},
                             {0, 2, 1, "coronal, R on the right", "x right, z up"},
                             {1, 2, 0, "sagittal, A on the right", "y right, z up"}};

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

}  // namespace

absl::StatusOr<std::string> DrawReport(const Image& input, const Result& result) {
  const uint64_t shown = result.joint_frames ? TypicalVolume(input.voxels) : 0;
  const std::vector<float> before = VolumeOf(input.voxels, shown);
  const std::vector<float> after = VolumeOf(result.outputs[0], shown);
  const std::vector<float> sigma = VolumeOf(*result.Find("sigma"), 0);
  if (after.size() != before.size() || sigma.size() != before.size()) {
    return Invalid("--report needs a model whose outputs have the size of its input");
  }
  std::vector<float> residual(before.size());
  std::ranges::transform(before, after, residual.begin(), std::minus<>());
  const double black = std::min(0.0, Quantile(after, 0.005));
  const double white = Quantile(after, 0.998);
  // Outside a mask no sigma is applied.
  std::vector<float> applied = sigma;
  std::erase(applied, 0);
  const double noise = Quantile(std::move(applied), 0.99);
  std::vector<Column> columns = {{"input", before, black, white},
                                 {"result", after, black, white},
                                 {"residual", residual, -3 * noise, 3 * noise},
                                 {"noise map", sigma, 0, 1.5 * noise}};
  // Anatomy that was removed a little from every frame shows here first.
  std::vector<float> rms;
  if (result.joint_frames) {
    rms = ResidualRms(input.voxels, result.outputs[0]);
    columns.push_back({"residual RMS over frames", rms, 0, 1.5 * noise});
  }

  const std::vector<Affine> affines = input.info.Affines();
  const std::array<Axis, 3> axes = FindAxes(input, affines);
  const double longest = std::ranges::max(axes, {}, &Axis::Length).Length();
  const auto pixels = [&](size_t axis) {
    return static_cast<int>(std::ceil(kPanel * (axes[axis].Length() / longest)));
  };
  const auto left = [](int column) { return kGap + column * (kPanel + kGap); };
  int top = kGap + 2 * kLine;
  Canvas canvas(left(static_cast<int>(columns.size())),
                top + pixels(1) + 2 * pixels(2) + 3 * (kLine + 2 * kGap) + kLine + kGap, 32);
  for (int i = 0; const Column& column : columns) {
    canvas.Write(left(i), kGap, column.title);
    canvas.Write(left(i++), kGap + kLine,
                 absl::StrFormat("%.4g to %.4g", column.black, column.white), 160);
  }
  for (const Plane& plane : kPlanes) {
    canvas.Write(kGap, top + kGap, affines.empty() ? plane.unoriented_name : plane.name, 160);
    top += kGap + kLine;
    for (int i = 0; const Column& column : columns) {
      DrawPanel(canvas, left(i++), top, pixels(plane.across), pixels(plane.up), column, axes,
                plane);
    }
    top += pixels(plane.up) + kGap;
  }
  canvas.Write(
      kGap, top + kGap,
      absl::StrFormat(
          "%s voxels, %ssigma %.4g %s, model %s version %d", DescribeExtents(input.info.extents),
          result.joint_frames ? absl::StrFormat("joint, frame %d, ", shown) : "", result.sigma,
          result.sigma_estimated ? "estimated" : "given", result.model, result.model_version));
  return canvas.ToPng();
}

}  // namespace stillvox::client
