#include "client/cli/report.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "absl/strings/str_format.h"
#include "client/cli/panels.h"
#include "client/cli/series_maps.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

constexpr int kPanel = 384;
constexpr int kGap = 8;
constexpr int kLine = Canvas::kLetterHeight + 6;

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
