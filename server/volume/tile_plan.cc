#include "server/volume/tile_plan.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "absl/strings/str_cat.h"

namespace stillvox {
namespace {

constexpr int64_t kMaxRuleStep = 1024;

// The first slab's upload and the last one's download overlap no computation. Thin slabs are
// therefore worth some extra voxels: this share of the work, divided by the number of slabs.
constexpr double kPipelineCost = 0.2;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Any axis can be cut into tiles of at most this side whose two overlaps do not meet.
int64_t SmallestSide(const TileRule& rule) {
  return (CeilDiv(3 * rule.overlap, rule.multiple) + 2) * rule.multiple;
}

// The length of `count` overlapping tiles together, in units of rule.multiple.
int64_t Units(int64_t length, int64_t count, const TileRule& rule) {
  return CeilDiv(length + (count - 1) * rule.overlap, rule.multiple);
}

struct Split {
  int64_t count;
  int64_t side;   // of the largest tile, with padding
  int64_t total;  // of all tiles, with padding
};

// The ways to split an axis, from one tile down to the smallest tiles.
std::vector<Split> Splits(int64_t length, const TileRule& rule) {
  std::vector<Split> splits;
  for (int64_t count = 1; splits.empty() || splits.back().side > SmallestSide(rule); ++count) {
    const int64_t units = Units(length, count, rule);
    const int64_t side = CeilDiv(units, count) * rule.multiple;
    if (splits.empty() || side < splits.back().side) {
      splits.push_back({count, side, units * rule.multiple});
    }
  }
  return splits;
}

// The rule for x and y: whole columns, unless tiles are too small for that.
TileRule InPlane(const TileRule& rule) {
  TileRule columns = rule;
  columns.multiple = std::lcm(rule.multiple, rule.column);
  const int64_t side = SmallestSide(columns);
  return side * side * SmallestSide(rule) <= rule.max_voxels ? columns : rule;
}

// The number of tiles along each axis that costs least.
Extent ChooseCounts(const Extent& volume, const TileRule& rule) {
  const auto padded = [&](int64_t length) { return Units(length, 1, rule) * rule.multiple; };
  if (padded(volume.x) * padded(volume.y) * padded(volume.z) <= rule.max_voxels) return {1, 1, 1};

  const auto in_plane = [&](int64_t length) {
    std::vector<Split> splits = Splits(length, InPlane(rule));
    // An axis without cuts takes no memory for the rest of its last column.
    splits[0].side = padded(length);
    return splits;
  };
  const std::vector<Split> ys = in_plane(volume.y);
  const std::vector<Split> zs = Splits(volume.z, rule);
  Extent best;
  double least = std::numeric_limits<double>::infinity();
  for (const Split& x : in_plane(volume.x)) {
    for (const Split& y : ys) {
      const auto z = std::ranges::partition_point(
          zs, [&](const Split& split) { return x.side * y.side * split.side > rule.max_voxels; });
      if (z == zs.end()) continue;
      // A voxel more for each tile keeps tiles large where they do not overlap at all.
      const int64_t work = (x.total + x.count) * (y.total + y.count) * (z->total + z->count);
      const double cost = static_cast<double>(work) * (1 + kPipelineCost / z->count);
      if (cost < least) {
        least = cost;
        best = {x.count, y.count, z->count};
      }
    }
  }
  return best;
}

float Mix(float earlier, float later, float weight) { return earlier + weight * (later - earlier); }

}  // namespace

absl::Status CheckTileRule(const TileRule& rule) {
  if (rule.multiple < 1 || rule.multiple > kMaxRuleStep || rule.overlap < 0 ||
      rule.overlap > kMaxRuleStep) {
    return absl::InvalidArgumentError(
        absl::StrCat("the tile multiple is ", rule.multiple, " and the overlap is ", rule.overlap,
                     "; they must be at least 1 and 0, and at most ", kMaxRuleStep));
  }
  if (rule.is_fixed()) {
    const int64_t least = std::max<int64_t>(2 * rule.overlap, 1);
    if (std::min({rule.fixed.x, rule.fixed.y, rule.fixed.z}) >= least) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(
        "tiles of ", rule.fixed.x, "x", rule.fixed.y, "x", rule.fixed.z,
        " are too small for an overlap of ", rule.overlap, "; each side needs at least ", least));
  }
  const int64_t side = SmallestSide(rule);
  if (rule.max_voxels < side * side * side) {
    return absl::InvalidArgumentError(
        absl::StrCat("tiles of ", rule.max_voxels, " voxels are too small for an overlap of ",
                     rule.overlap, "; allow at least ", side * side * side));
  }
  return absl::OkStatus();
}

TilePlan::Axis::Axis(int64_t length, int64_t count, int64_t shift, const TileRule& rule)
    : length(length) {
  const int64_t units = Units(length, count, rule);
  const int64_t side = CeilDiv(units, count) * rule.multiple;
  const int64_t stride = side - rule.overlap;
  int64_t least_size = 0;
  if (count > 1 && shift % stride != 0) {
    // The even grid has its first cut at `stride`, which is the same as at zero.
    for (int64_t cut = shift % stride; cut + rule.overlap < length; cut += stride) {
      cuts.push_back(cut);
    }
    // A sliver at a face gets more context than it contributes.
    least_size = side / 2;
  } else {
    int64_t cut = 0;
    for (int64_t i = 0; i + 1 < count; ++i) {
      cut += (units / count + (i < units % count ? 1 : 0)) * rule.multiple - rule.overlap;
      cuts.push_back(cut);
    }
  }
  // The network computes a whole tile anyway, and context serves it better than padding.
  if (rule.is_fixed()) least_size = std::min(side, length);
  for (size_t i = 0; i <= cuts.size(); ++i) {
    const int64_t begin = i == 0 ? 0 : std::min(cuts[i - 1], length - least_size);
    const int64_t end = i == cuts.size() ? length : std::max(cuts[i] + rule.overlap, least_size);
    segments.push_back({begin, end - begin, stored});
    stored += end - begin;
  }
}

TilePlan::TilePlan(const Extent& volume, const TileRule& rule, const Extent& shift) {
  if (rule.is_fixed()) {
    const auto cut = [&](int64_t Extent::* axis) {
      TileRule along = rule;
      along.multiple = rule.fixed.*axis;
      const int64_t count = CeilDiv(volume.*axis - rule.overlap, along.multiple - rule.overlap);
      return Axis(volume.*axis, std::max<int64_t>(count, 1), shift.*axis, along);
    };
    x_ = cut(&Extent::x);
    y_ = cut(&Extent::y);
    z_ = cut(&Extent::z);
  } else {
    const Extent counts = ChooseCounts(volume, rule);
    x_ = Axis(volume.x, counts.x, shift.x, InPlane(rule));
    y_ = Axis(volume.y, counts.y, shift.y, InPlane(rule));
    z_ = Axis(volume.z, counts.z, shift.z, rule);
  }
  for (int64_t i = 0; i < rule.overlap; ++i) {
    // Smoothstep, which gives little weight to the voxels at a tile's face: they lack context.
    const double t = (static_cast<double>(i) + 0.5) / static_cast<double>(rule.overlap);
    ramp_.push_back(static_cast<float>(t * t * (3 - 2 * t)));
  }
}

int64_t TilePlan::Offset(const Segment& x, const Segment& y, const Segment& z) const {
  return z.offset * y_.stored * x_.stored + z.size * (y.offset * x_.stored + y.size * x.offset);
}

Tile TilePlan::tile(int64_t slab, int64_t index) const {
  const Segment& x = x_.segments[index % x_.segments.size()];
  const Segment& y = y_.segments[index / x_.segments.size()];
  const Segment& z = z_.segments[slab];
  return {{x.begin, y.begin, z.begin}, {x.size, y.size, z.size}, Offset(x, y, z)};
}

int64_t TilePlan::SlabsWithin(int64_t slices) const {
  const auto within = [&](const Segment& z) { return z.begin + z.size <= slices; };
  return std::ranges::partition_point(z_.segments, within) - z_.segments.begin();
}

int64_t TilePlan::SlicesFinishedBy(int64_t slabs) const {
  return slabs == 0 ? 0 : slabs == this->slabs() ? z_.length : z_.cuts[slabs - 1];
}

void TilePlan::JoinAlongX(const float* stored, const Segment& sy, const Segment& sz, int64_t y,
                          int64_t z, std::span<float> row) const {
  const int64_t tile_row = (z - sz.begin) * sy.size + (y - sy.begin);
  int64_t filled = 0;
  for (size_t i = 0; i < x_.segments.size(); ++i) {
    const Segment& sx = x_.segments[i];
    const float* values = stored + Offset(sx, sy, sz) + tile_row * sx.size;
    if (i > 0) {
      const int64_t cut = x_.cuts[i - 1];
      for (int64_t k = 0; k < std::ssize(ramp_); ++k) {
        row[cut + k] = Mix(row[cut + k], values[cut + k - sx.begin], ramp_[k]);
      }
    }
    const int64_t end = i == x_.cuts.size() ? x_.length : x_.cuts[i] + std::ssize(ramp_);
    std::copy_n(values + (filled - sx.begin), end - filled, row.data() + filled);
    filled = end;
  }
}

template <typename Read>
void TilePlan::Across(const Axis& axis, int64_t position, std::span<float> row,
                      std::span<float> spare, const Read& read) const {
  const auto last = std::ranges::upper_bound(axis.cuts, position) - axis.cuts.begin();
  if (last == 0 || position - axis.cuts[last - 1] >= std::ssize(ramp_)) {
    return read(axis.segments[last], row);
  }
  read(axis.segments[last - 1], row);
  read(axis.segments[last], spare);
  const float weight = ramp_[position - axis.cuts[last - 1]];
  for (size_t i = 0; i < row.size(); ++i) row[i] = Mix(row[i], spare[i], weight);
}

void TilePlan::BlendRow(const float* stored, int64_t y, int64_t z, std::span<float> row,
                        std::span<float> scratch) const {
  Across(z_, z, row, scratch.first(row.size()), [&](const Segment& sz, std::span<float> slab_row) {
    Across(y_, y, slab_row, scratch.last(row.size()),
           [&](const Segment& sy, std::span<float> to) { JoinAlongX(stored, sy, sz, y, z, to); });
  });
}

}  // namespace stillvox
