#include "server/volume/foreground.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/common/cpu_scalar.h"
#include "kernels/volume/convert.h"

namespace stillvox {
namespace {

using kernels::volume::IsFinite;
using kernels::volume::Load;

// The floor and the bright tissue are these quantiles of the cells' levels.
constexpr double kFloorQuantile = 0.1;
constexpr double kBrightQuantile = 0.995;
// Air reaches up to this many times the floor. For Rayleigh noise that is 4.7 standard deviations
// of a cell above the mean, and the level of tissue whose signal is 1.2 sigma.
constexpr float kAirOverFloor = 1.4F;
// A scanner's noise is uneven, so air may reach to this share of the bright tissue. Under a surface
// coil so does dim tissue. Air therefore ends this many of the floor's standard deviations above
// it, unless the brighter cells are as rough as noise too.
constexpr float kAirOverBright = 0.03F;
constexpr float kDeviationsOfAir = 3;
constexpr float kLeastContrast = 1.5F;
// Roughness is 1.41 for Gaussian noise, 0.59 for Rayleigh noise and 0.45 for a signal of 2 sigma.
// The sum of squares of many coils is smoother, so a floor that is very dark needs less.
constexpr float kNoiseRoughness = 0.45F;
constexpr float kDarkNoiseRoughness = 0.1F;
constexpr float kDarkContrast = 12;
// The mean difference of two Gaussian samples, in standard deviations.
constexpr float kMeanDifference = 1.13F;
// Dim tissue can be as dark and as smooth as such a floor, but it brightens gradually, where air
// ends at the skin. This share of the rises from the floor to kRise times the air must be abrupt.
constexpr float kLeastAbruptShare = 0.4F;
constexpr float kRise = 3;

constexpr int64_t kLevelSamples = 1 << 14;
constexpr int64_t kRoughnessSamples = 256;
// Keeps the sum of a cell within a float.
constexpr float kShrink = 1.0F / 8192;

int64_t CellSide(const Extent& extent) {
  return std::min({extent.x, extent.y, extent.z}) < 4 ? 8 : 4;
}

// The last cell of an axis also takes the voxels that are left over.
Extent CountCells(const Extent& extent) {
  Extent cells;
  for (const auto axis : kAxes) cells.*axis = std::max<int64_t>(extent.*axis / CellSide(extent), 1);
  return cells;
}

template <VoxelType kType>
void AddMagnitudes(const std::byte* row, int64_t width, float* __restrict sums) {
  for (int64_t x = 0; x < width; ++x) {
    for (int part = 0; part < Parts(kType); ++part) {
      const float magnitude = std::fabs(Load(kType, row, x, part));
      sums[x] += magnitude <= FLT_MAX ? kShrink * magnitude : 0;
    }
  }
}

STILLVOX_CPU_CLONES void AddRow(VoxelType type, const std::byte* row, std::span<float> sums) {
  using enum VoxelType;
  const int64_t width = std::ssize(sums);
  if (type == kInt16) return AddMagnitudes<kInt16>(row, width, sums.data());
  if (type == kUint16) return AddMagnitudes<kUint16>(row, width, sums.data());
  if (type == kFloat16) return AddMagnitudes<kFloat16>(row, width, sums.data());
  if (type == kFloat32) return AddMagnitudes<kFloat32>(row, width, sums.data());
  AddMagnitudes<kComplex64>(row, width, sums.data());
}

float Quantile(std::vector<float>& values, double share) {
  const auto at = values.begin() + static_cast<int64_t>(share * (std::ssize(values) - 1));
  std::ranges::nth_element(values, at);
  return *at;
}

// Calls visit(first, stride, length) for each line of cells along each axis in turn.
template <typename Visit>
void ForEachLine(const Extent& cells, const Visit& visit) {
  int64_t stride = 1;
  for (const auto axis : kAxes) {
    const int64_t length = cells.*axis;
    for (int64_t block = 0; block < cells.voxels(); block += stride * length) {
      for (int64_t first = block; first < block + stride; ++first) visit(first, stride, length);
    }
    stride *= length;
  }
}

}  // namespace

int64_t ForegroundFinder::ScratchBytes(const Extent& extent) {
  return CountCells(extent).voxels() * static_cast<int64_t>(sizeof(float) + 2);
}

ForegroundFinder::ForegroundFinder(VoxelType type, const std::byte* image, const Extent& extent,
                                   std::span<std::byte> scratch)
    : type_(type),
      extent_(extent),
      side_(CellSide(extent)),
      cells_(CountCells(extent)),
      volume_(image),
      levels_(reinterpret_cast<float*>(scratch.data()), cells_.voxels()),
      tissue_(reinterpret_cast<uint8_t*>(&scratch[levels_.size_bytes()]), levels_.size()),
      kept_(tissue_.data() + tissue_.size(), levels_.size()) {
  std::ranges::fill(tissue_, 0);
}

Box ForegroundFinder::VoxelsOf(const Extent& cell) const {
  Box box;
  for (const auto axis : kAxes) {
    box.origin.*axis = cell.*axis * side_;
    box.extent.*axis = cell.*axis + 1 < cells_.*axis ? side_ : extent_.*axis - box.origin.*axis;
  }
  return box;
}

Extent ForegroundFinder::CellAt(int64_t index) const {
  return {index % cells_.x, index / cells_.x % cells_.y, index / (cells_.x * cells_.y)};
}

std::pair<int, int> ForegroundFinder::CountNeighbours(int64_t index, float level) const {
  const Extent cell = CellAt(index);
  int above = 0;
  int all = 0;
  int64_t stride = 1;
  for (const auto axis : kAxes) {
    for (const int step : {-1, 1}) {
      if (cell.*axis + step < 0 || cell.*axis + step == cells_.*axis) continue;
      above += static_cast<int>(levels_[index + step * stride] > level);
      ++all;
    }
    stride *= cells_.*axis;
  }
  return {above, all};
}

void ForegroundFinder::Advance(int64_t slices) {
  while (true) {
    const Box layer = VoxelsOf({0, 0, layer_});
    if (slices_before_ + layer.origin.z + layer.extent.z > slices) return;
    MeasureLayer();
    if (++layer_ < cells_.z) continue;
    MarkTissue();
    layer_ = 0;
    slices_before_ += extent_.z;
    volume_ += extent_.voxels() * VoxelBytes(type_);
  }
}

void ForegroundFinder::MeasureLayer() {
  std::vector<float> sums(extent_.x);
  float* level = &levels_[layer_ * cells_.y * cells_.x];
  for (Extent cell{0, 0, layer_}; cell.y < cells_.y; ++cell.y) {
    const auto [origin, size] = VoxelsOf({0, cell.y, layer_});
    std::ranges::fill(sums, 0);
    for (int64_t z = origin.z; z < origin.z + size.z; ++z) {
      for (int64_t y = origin.y; y < origin.y + size.y; ++y) {
        AddRow(type_, volume_ + (z * extent_.y + y) * extent_.x * VoxelBytes(type_), sums);
      }
    }
    for (cell.x = 0; cell.x < cells_.x; ++cell.x) {
      const Box box = VoxelsOf(cell);
      const auto first = sums.begin() + box.origin.x;
      *level++ = std::accumulate(first, first + box.extent.x, 0.0F) / box.voxels();
    }
  }
}

// How much voxels differ, relative to their size. They are compared two apart, because a scanner
// that interpolates makes next neighbours alike.
float ForegroundFinder::Roughness(const Box& box) const {
  const auto along = std::ranges::max(kAxes, {}, [&](auto axis) { return box.extent.*axis; });
  Box pairs = box;
  pairs.extent.*along -= 2;
  double difference = 0;
  double size = 0;
  for (int64_t i = 0; i < pairs.voxels(); ++i) {
    Extent at{box.origin.x + i % pairs.extent.x, box.origin.y + i / pairs.extent.x % pairs.extent.y,
              box.origin.z + i / (pairs.extent.x * pairs.extent.y)};
    const float a = Load(type_, volume_, Box{{}, extent_}.IndexOf(at), 0);
    at.*along += 2;
    const float b = Load(type_, volume_, Box{{}, extent_}.IndexOf(at), 0);
    if (!IsFinite(a) || !IsFinite(b)) continue;
    difference += std::fabs(double{a} - b);
    size += (double{std::fabs(a)} + std::fabs(b)) / 2;
  }
  return size > 0 ? static_cast<float>(difference / size) : 0;
}

float ForegroundFinder::RoughnessQuantile(std::span<const int64_t> cells, double share) const {
  std::vector<float> values;
  const auto step = kernels::CeilDiv<int64_t>(std::ssize(cells), kRoughnessSamples);
  for (int64_t i = 0; i < std::ssize(cells); i += step) {
    values.push_back(Roughness(VoxelsOf(CellAt(cells[i]))));
  }
  return values.empty() ? 0 : Quantile(values, share);
}

bool ForegroundFinder::EndsAbruptly(float floor, float air) const {
  int64_t rises = 0;
  int64_t abrupt = 0;
  const auto follow = [&](int64_t first, int64_t stride, int64_t length) {
    int64_t last_on_floor = -1;
    for (int64_t i = 0; i < length; ++i) {
      const float level = levels_[first + i * stride];
      if (level <= air) {
        // What is far darker may be the true air, whose edge says nothing of this floor.
        last_on_floor = level > floor / 2 ? i : -1;
      } else if (level > kRise * air && last_on_floor >= 0) {
        ++rises;
        abrupt += static_cast<int64_t>(i - std::exchange(last_on_floor, -1) <= 2);
      }
    }
  };
  ForEachLine(cells_, [&](int64_t first, int64_t stride, int64_t length) {
    follow(first, stride, length);
    follow(first + (length - 1) * stride, -stride, length);
  });
  return abrupt > kLeastAbruptShare * rises;
}

// Cells up to this level are air. Zero unless the volume clearly has air with noise in it.
float ForegroundFinder::AirLevel() const {
  int64_t step = kernels::CeilDiv(cells_.voxels(), kLevelSamples);
  // A step that shares a factor with a layer would meet the same few columns again and again.
  while (std::gcd(step, cells_.x * cells_.y) != 1) ++step;
  std::vector<int64_t> samples;
  std::vector<float> values;
  for (int64_t i = 0; i < cells_.voxels(); i += step) {
    // A cell at the rim of zeroed air is dark and rough without being noise.
    const auto [filled, all] = CountNeighbours(i, 0);
    if (levels_[i] == 0 || filled < all) continue;
    samples.push_back(i);
    values.push_back(levels_[i]);
  }
  if (samples.empty()) return 0;
  const float floor = Quantile(values, kFloorQuantile);
  const float bright = Quantile(values, kBrightQuantile);
  const float highest = std::max(kAirOverFloor * floor, kAirOverBright * bright);
  if (bright < kLeastContrast * highest) return 0;

  const auto roughness_between = [&](float low, float high, double share) {
    std::vector<int64_t> band;
    std::ranges::copy_if(samples, std::back_inserter(band),
                         [&](int64_t i) { return levels_[i] > low && levels_[i] <= high; });
    return RoughnessQuantile(band, share);
  };
  const float roughness = roughness_between(0, kAirOverFloor * floor, 0.5);
  if (roughness <= (bright > kDarkContrast * floor ? kDarkNoiseRoughness : kNoiseRoughness)) {
    return 0;
  }
  const float deviation = floor * roughness / kMeanDifference;
  float air = std::clamp(floor + kDeviationsOfAir * deviation, kAirOverFloor * floor, highest);
  while (air < highest) {
    const float next = std::min(kAirOverFloor * air, highest);
    if (roughness_between(air, next, 0.25) <= kNoiseRoughness) break;
    air = next;
  }
  return roughness > kNoiseRoughness || EndsAbruptly(floor, air) ? air : 0;
}

void ForegroundFinder::MarkTissue() {
  const float air = AirLevel();
  for (int64_t i = 0; i < cells_.voxels(); ++i) {
    if (levels_[i] <= air) continue;
    // By chance a lone cell of air can be a little brighter than the rest.
    if (levels_[i] > 1.5F * air || CountNeighbours(i, air).first >= 2) tissue_[i] = 1;
  }
}

void ForegroundFinder::Finish(std::span<uint8_t> mask) {
  uint8_t* const kept = kept_.data();
  std::ranges::fill(kept_, 0);
  ForEachLine(cells_,
              [kept, tissue = tissue_.data()](int64_t first, int64_t stride, int64_t length) {
                int64_t last = first + (length - 1) * stride;
                while (first <= last && tissue[first] == 0) first += stride;
                while (first <= last && tissue[last] == 0) last -= stride;
                for (int64_t i = first; i <= last; i += stride) kept[i] = 1;
              });
  ForEachLine(cells_, [kept](int64_t first, int64_t stride, int64_t length) {
    uint8_t before = 0;
    for (int64_t i = first, left = length; left > 0; i += stride, --left) {
      const uint8_t here = kept[i];
      kept[i] = before | here | (left > 1 ? kept[i + stride] : 0);
      before = here;
    }
  });

  std::vector<uint8_t> row(extent_.x);
  const int shift = std::countr_zero(static_cast<uint64_t>(side_));
  for (int64_t first = 0; first < cells_.voxels(); first += cells_.x) {
    for (int64_t x = 0; x < extent_.x; ++x)
      row[x] = kept[first + std::min(x >> shift, cells_.x - 1)];
    const auto [origin, size] = VoxelsOf(CellAt(first));
    for (int64_t z = origin.z; z < origin.z + size.z; ++z) {
      for (int64_t y = origin.y; y < origin.y + size.y; ++y) {
        std::ranges::copy(row, &mask[(z * extent_.y + y) * extent_.x]);
      }
    }
  }
}

}  // namespace stillvox
