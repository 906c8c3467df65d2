#include "client/cli/bids/pictures.h"

#include <algorithm>
#include <cmath>

#include "client/cli/bids/derivative.h"
#include "client/cli/panels.h"
#include "client/cli/series_maps.h"
#include "client/library/errors.h"

namespace stillvox::client::bids {
namespace {

// Of bright tissue. What is dimmer counts as air.
constexpr double kTissueThreshold = 0.15;

double MeanOfTissue(std::vector<float> values) {
  for (float& value : values) value = std::abs(value);
  const double threshold = kTissueThreshold * Quantile(values, 0.998);
  double sum = 0;
  double count = 0;
  for (const float value : values) {
    if (!std::isfinite(value) || value <= threshold) continue;
    sum += value;
    ++count;
  }
  return sum / std::max(count, 1.0);
}

// The plane with the most voxels is large, and the two others are beside it.
absl::StatusOr<std::string> Draw(const Column& column, const std::array<Axis, 3>& axes) {
  std::array planes = std::to_array(kPlanes);
  std::ranges::stable_sort(planes, {},
                           [&](const Plane& plane) { return axes[plane.through].extent; });
  Canvas canvas(kPictureWidth, kPictureHeight, 32);
  for (int i = 0; i < 3; ++i) {
    const int side = i == 0 ? kPictureHeight : kPictureHeight / 2;
    const double across = axes[planes[i].across].Length();
    const double up = axes[planes[i].up].Length();
    const double scale = (side - 4) / std::max(across, up);
    const auto width = static_cast<int>(std::ceil(across * scale));
    const auto height = static_cast<int>(std::ceil(up * scale));
    DrawPanel(canvas, (i == 0 ? 0 : kPictureHeight) + (side - width) / 2,
              (i == 2 ? side : 0) + (side - height) / 2, width, height, column, axes, planes[i]);
  }
  return canvas.ToPng();
}

}  // namespace

fs::path PictureOf(const fs::path& result, const char* picture) {
  return absl::StrCat(kFiguresName, "/", WithoutExtension(result.native()), "_", picture, ".png");
}

absl::StatusOr<Pictures> DrawPictures(const Image& input, const ArrayView& result, double sigma) {
  const uint64_t shown = TypicalVolume(input.voxels);
  const std::vector<float> before = VolumeOf(input.voxels, shown);
  const std::vector<float> after = VolumeOf(result, shown);
  std::vector<float> residual(before.size());
  std::ranges::transform(before, after, residual.begin(), std::minus<>());
  const double black = std::min(0.0, Quantile(after, 0.005));
  const double white = Quantile(after, 0.998);
  const double limit = sigma > 0 ? 3 * sigma : Quantile(residual, 0.998);
  const Column columns[] = {{kPictures[0], before, black, white},
                            {kPictures[1], after, black, white},
                            {kPictures[2], residual, -limit, limit}};
  Pictures pictures{.signal = MeanOfTissue(after)};
  const std::array<Axis, 3> axes = FindAxes(input, input.info.Affines());
  for (size_t i = 0; i < kPictures.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(pictures.pngs[i], Draw(columns[i], axes));
  }
  return pictures;
}

}  // namespace stillvox::client::bids
