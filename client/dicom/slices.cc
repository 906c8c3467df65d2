#include "client/dicom/slices.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/numbers.h"
#include "client/dicom/csa_header.h"
#include "client/library/errors.h"
#include "dcmtk/dcmdata/dcdeftag.h"

namespace stillvox::client::dicom {
namespace {

constexpr double kMaxCount = 65535;

// The first of these attributes that has a number, or zero.
double FirstNumber(const Attributes& image, const auto&... tags) {
  std::optional<double> found;
  (... || (found = image.Number(tags)));
  return found.value_or(0);
}

std::optional<Vector> ReadVector(const Attributes& image, const auto& tag) {
  const std::vector<double> numbers = image.Numbers(tag);
  if (numbers.size() != 3) return std::nullopt;
  return Vector{numbers[0], numbers[1], numbers[2]};
}

std::optional<Plane> ReadPlane(const Attributes& image, const PixelFormat& format) {
  constexpr double kMaxMillimetres = 1e6;
  const std::optional<Vector> position = ReadVector(image, DCM_ImagePositionPatient);
  const std::vector<double> cosines = image.Numbers(DCM_ImageOrientationPatient);
  const std::vector<double> spacing = image.Numbers(DCM_PixelSpacing);
  if (!position || cosines.size() != 6 || spacing.size() != 2) return std::nullopt;
  const Plane plane{*position,
                    {cosines[0], cosines[1], cosines[2]},
                    {cosines[3], cosines[4], cosines[5]},
                    {spacing[1], spacing[0]},
                    format.columns,
                    format.rows};
  const bool sound = std::abs(Distance(plane.Normal(), {}) - 1) < 0.01 &&
                     Distance(*position, {}) < kMaxMillimetres && std::ranges::min(spacing) > 0;
  return sound ? std::optional(plane) : std::nullopt;
}

ImageType ReadType(const Attributes& image) {
  // Philips's private copy of Image Type in each frame says more than Frame Type does.
  ImageType type = ImageType::Parse(image.Has(DCM_FrameType) ? image.Text(DCM_FrameType)
                                                             : image.Text(DCM_ImageType));
  if (image.Has(DCM_FrameType) && image.Has(kPhilipsScaleSlope)) {
    const ImageType classic = ImageType::Parse(image.Text(DCM_ImageType));
    if (classic.not_a_scan == &kMap) type.not_a_scan = &kMap;
    if (classic.dixon != Dixon::kNone) type.dixon = classic.dixon;
  }
  constexpr std::string_view kUnitsOfMaps[] = {"ms", "Hz", "cm/s", "mm^2/s"};
  if (std::ranges::count(kUnitsOfMaps, image.Text(DCM_RescaleType)) > 0) type.not_a_scan = &kMap;
  const Component stated = ImageType::Parse(image.Text(DCM_ComplexImageComponent)).component;
  // Some classic images call every component a magnitude here.
  if (type.component == Component::kUnstated || stated > Component::kMagnitude) {
    type.component = stated;
  }
  if (const std::optional<double> ge = image.Number(kGeImageType); ge >= 0 && ge <= 3) {
    constexpr Component kGeComponents[] = {Component::kMagnitude, Component::kPhase,
                                           Component::kReal, Component::kImaginary};
    type.component = std::max(type.component, kGeComponents[static_cast<int>(*ge)]);
  }
  return type;
}

Weighting ReadWeighting(const Attributes& image, double b_value) {
  // Scanners give unweighted images small b-values and any direction.
  constexpr double kLeastWeighted = 50;
  if (b_value <= kLeastWeighted) return Weighting::kNone;
  std::optional<Vector> direction = ReadVector(image, DCM_DiffusionGradientOrientation);
  if (!direction) direction = ReadVector(image, kUihDirection);
  if (direction && *direction != Vector{}) return Weighting::kDirectional;
  const bool isotropic = direction || image.Text(DCM_DiffusionDirectionality) == "ISOTROPIC" ||
                         image.Text(kSiemensDirectionality) == "ISOTROPIC" ||
                         image.Text(kPhilipsDirection) == "I";
  return isotropic ? Weighting::kIsotropic : Weighting::kDirectional;
}

double ReadAcquisitionTime(const Attributes& image) {
  constexpr size_t kDateDigits = 8;
  std::string text = image.Text(DCM_FrameAcquisitionDateTime);
  text = text.size() > kDateDigits ? text.substr(kDateDigits) : image.Text(DCM_AcquisitionTime);
  double hhmmss = 0;
  if (!absl::SimpleAtod(text.substr(0, text.find_first_not_of("0123456789.")), &hhmmss)) return 0;
  if (!std::isfinite(hhmmss)) return 0;
  return 3600 * std::floor(hhmmss / 1e4) + 60 * std::fmod(std::floor(hhmmss / 100), 100) +
         std::fmod(hhmmss, 100);
}

void ReadScale(const Attributes& image, Slice& slice) {
  const double slope = FirstNumber(image, DCM_RescaleSlope);
  slice.slope = slope == 0 ? 1 : slope;
  slice.intercept = FirstNumber(image, DCM_RescaleIntercept);
  // Philips rescales for display. Only these values can be compared between images.
  if (const double scale = FirstNumber(image, kPhilipsScaleSlope); scale > 0) {
    slice.intercept /= slice.slope * scale;
    slice.slope = 1 / scale;
  }
}

// All but its plane and its place in the file.
Slice Describe(const Attributes& image, const Instance& instance, int frame) {
  Slice slice;
  slice.frame = frame;
  slice.first_pixel = size_t{1} * frame * instance.format.rows * instance.format.columns;
  slice.nominal_spacing = std::abs(FirstNumber(image, DCM_SpacingBetweenSlices));
  slice.thickness = std::abs(FirstNumber(image, DCM_SliceThickness));
  slice.stack_id = image.Text(DCM_StackID);
  slice.type = ReadType(image);
  // Lossy compression makes any image a derived one.
  if (instance.format.lossy && slice.type.not_a_scan == &kDerived) slice.type.not_a_scan = nullptr;
  const double b_value =
      FirstNumber(image, DCM_DiffusionBValue, kPhilipsBValue, kSiemensBValue, kUihBValue);
  slice.weighting = ReadWeighting(image, b_value);
  slice.echo_time = FirstNumber(image, DCM_EffectiveEchoTime, DCM_EchoTime);
  slice.time_point = FirstNumber(image, DCM_TemporalPositionIndex, DCM_TemporalPositionIdentifier);
  slice.acquisition_time = ReadAcquisitionTime(image);
  // Philips's instance numbers can run differently in each slice, so its own counters come first.
  slice.order = {FirstNumber(image, DCM_EchoNumbers),
                 slice.time_point,
                 FirstNumber(image, kPhilipsCardiacPhase),
                 image.Text(kPhilipsLabelType).starts_with('L') ? 1.0 : 0.0,
                 FirstNumber(image, kPhilipsGradientNumber),
                 FirstNumber(image, kPhilipsBValueNumber),
                 FirstNumber(image, DCM_AcquisitionNumber),
                 static_cast<double>(instance.number.value_or(0)),
                 FirstNumber(image, DCM_ConcatenationFrameOffsetNumber) + frame,
                 slice.acquisition_time,
                 FirstNumber(image, DCM_TriggerTime),
                 FirstNumber(image, DCM_InversionTime),
                 b_value};
  ReadScale(image, slice);
  return slice;
}

// Cuts the image into a tile for each plane, in rows of `across`.
absl::Status AddTiles(const Slice& whole, const std::vector<Plane>& planes, int across, int down,
                      Instance& instance) {
  const PixelFormat& format = instance.format;
  if (format.columns % across != 0 || format.rows % down != 0) {
    return Invalid("it is damaged: ", format.columns, "x", format.rows, " pixels are not ",
                   planes.size(), " tiles");
  }
  for (size_t i = 0; i < planes.size(); ++i) {
    Slice& tile = instance.slices.emplace_back(whole);
    tile.plane = planes[i];
    tile.plane.width = format.columns / across;
    tile.plane.height = format.rows / down;
    tile.first_pixel =
        i / across * tile.plane.height * format.columns + i % across * tile.plane.width;
    tile.in_stack_position = static_cast<int>(i) + 1;
  }
  return absl::OkStatus();
}

int SideOfSquare(size_t tiles) { return static_cast<int>(std::ceil(std::sqrt(tiles))); }

// The tiles of a square of images of the acquired size, or zero.
int GuessTiles(const Attributes& image, const PixelFormat& format) {
  const std::vector<double> matrix = image.Numbers(DCM_AcquisitionMatrix);
  if (matrix.size() != 4) return 0;
  const double across = format.columns / (matrix[0] + matrix[2]);
  const bool fits = across == format.rows / (matrix[1] + matrix[3]) && across == std::floor(across);
  return fits && across > 1 && across * across <= kMaxCount ? static_cast<int>(across * across) : 0;
}

absl::Status AddMosaic(const Attributes& image, const Slice& whole, Instance& instance) {
  const std::string_view csa = image.Bytes(kSiemensCsaImage);
  double tiles = image.Number(kSiemensMosaicTiles)
                     .value_or(FindCsaInteger(csa, "NumberOfImagesInMosaic").value_or(0));
  // Anonymisers remove private attributes.
  instance.tiles_guessed = tiles < 1;
  if (instance.tiles_guessed) tiles = GuessTiles(image, instance.format);
  if (tiles < 1 || tiles > kMaxCount) {
    instance.left_out = &kNoTileCount;
    return absl::OkStatus();
  }
  // Only the order and the distances of the tiles matter here, not where they lie.
  const double spacing = whole.nominal_spacing > 0 ? whole.nominal_spacing
                         : whole.thickness > 0     ? whole.thickness
                                                   : 1;
  std::vector<Plane> planes(static_cast<size_t>(tiles), whole.plane);
  for (size_t i = 0; i < planes.size(); ++i) {
    planes[i].position = AddScaled(whole.plane.position, spacing * i, whole.plane.Normal());
  }
  const int side = SideOfSquare(planes.size());
  return AddTiles(whole, planes, side, side, instance);
}

absl::Status AddGrid(const Attributes& image, const std::vector<DcmItem*>& tiles,
                     Instance& instance) {
  std::vector<Plane> planes;
  for (DcmItem* tile : tiles) {
    const std::optional<Plane> plane = ReadPlane(Attributes(*tile, &image), instance.format);
    if (!plane) {
      instance.left_out = &kNoGeometry;
      return absl::OkStatus();
    }
    planes.push_back(*plane);
  }
  const int across = SideOfSquare(planes.size());
  const int down = (static_cast<int>(planes.size()) + across - 1) / across;
  return AddTiles(Describe(Attributes(*tiles[0], &image), instance, 0), planes, across, down,
                  instance);
}

absl::Status AddFrames(const Attributes& dataset, const std::vector<DcmItem*>& frames,
                       Instance& instance) {
  if (std::ssize(frames) != instance.format.frames) {
    return Invalid("it is damaged: it has ", instance.format.frames, " frames and describes ",
                   frames.size());
  }
  const std::vector<DcmItem*> groups = dataset.Items(DCM_SharedFunctionalGroupsSequence);
  const Attributes shared = groups.empty() ? dataset : Attributes::OfGroups(*groups[0], dataset);
  for (int i = 0; i < instance.format.frames; ++i) {
    const Attributes frame = Attributes::OfGroups(*frames[i], shared);
    const std::optional<Plane> plane = ReadPlane(frame, instance.format);
    Slice& slice = instance.slices.emplace_back(Describe(frame, instance, i));
    slice.plane = plane.value_or(Plane());
    if (!plane) slice.type.not_a_scan = &kNoGeometry;
    slice.in_stack_position =
        static_cast<int>(std::clamp(FirstNumber(frame, DCM_InStackPositionNumber), 0.0, kMaxCount));
    instance.format.mapped |= frame.Has(DCM_RealWorldValueLastValueMapped);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status FindSlices(const Attributes& dataset, Instance& instance) {
  if (const auto frames = dataset.Items(DCM_PerFrameFunctionalGroupsSequence); !frames.empty()) {
    return AddFrames(dataset, frames, instance);
  }
  if (const auto tiles = dataset.Items(kUihGridSequence); !tiles.empty()) {
    return AddGrid(dataset, tiles, instance);
  }
  Slice slice = Describe(dataset, instance, 0);
  const std::optional<Plane> plane = ReadPlane(dataset, instance.format);
  if (!plane || instance.format.frames > 1 || dataset.Number(kUihGridTiles) > 1) {
    instance.left_out = slice.type.not_a_scan != nullptr && slice.type.not_a_scan != &kDerived
                            ? slice.type.not_a_scan
                            : &kNoGeometry;
    return absl::OkStatus();
  }
  slice.plane = *plane;
  if (slice.type.mosaic) return AddMosaic(dataset, slice, instance);
  instance.slices.push_back(slice);
  return absl::OkStatus();
}

}  // namespace stillvox::client::dicom
