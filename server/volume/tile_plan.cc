#include "server/volume/tile_plan.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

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

TilePlan::Axis::Axis(int64_t length, int64_t count, int64_t shift, const TileRule& rule) {
  // Segment i fades into segment i + 1 over the `overlap` voxels from cuts[i].
  std::vector<int64_t> cuts;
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
    const int64_t core_begin = i == 0 ? 0 : cuts[i - 1] + rule.overlap;
    const int64_t core_end = i == cuts.size() ? length : cuts[i];
    segments.push_back({{begin, end - begin}, {core_begin, core_end - core_begin}});
    covered += end - begin;
  }
}

TilePlan::TilePlan(const Extent& volume, const TileRule& rule, const Extent& shift)
    : overlap_(rule.overlap) {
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
}

Extent TilePlan::PlaceOf(int64_t slab, int64_t index) const {
  return {index % std::ssize(x_.segments), index / std::ssize(x_.segments), slab};
}

Box TilePlan::BoxOf(const Extent& place, Interval Segment::* part) const {
  const Interval& x = x_.segments[place.x].*part;
  const Interval& y = y_.segments[place.y].*part;
  const Interval& z = z_.segments[place.z].*part;
  return {{x.begin, y.begin, z.begin}, {x.size, y.size, z.size}};
}

Box TilePlan::tile(int64_t slab, int64_t index) const {
  return BoxOf(PlaceOf(slab, index), &Segment::whole);
}

Box TilePlan::core(int64_t slab, int64_t index) const {
  return BoxOf(PlaceOf(slab, index), &Segment::core);
}

int64_t TilePlan::RoomBefore(const Extent& place, int64_t copies) const {
  // The room along an axis of its first `count` segments.
  const auto room = [&](const Axis& axis, int64_t count) -> int64_t {
    if (count == 0) return 0;
    const Interval& last = axis.segments[count - 1].core;
    return last.begin + last.size + (count - 1) * (copies - 1) * overlap_;
  };
  const int64_t row = room(x_, std::ssize(x_.segments));
  const int64_t slabs_before = room(z_, place.z) * room(y_, std::ssize(y_.segments)) * row;
  if (place.z == slabs()) return slabs_before;
  const int64_t height = room(y_, place.y + 1) - room(y_, place.y);
  const int64_t depth = room(z_, place.z + 1) - room(z_, place.z);
  return slabs_before + depth * (room(y_, place.y) * row + height * room(x_, place.x));
}

int64_t TilePlan::seam_values() const {
  return RoomBefore({0, 0, slabs()}, 2) - RoomBefore({0, 0, slabs()}, 0);
}

Seam TilePlan::SeamBelow(const Extent& place, int axes) const {
  Seam seam{.offset = RoomBefore(place, 2) - RoomBefore(place, 0)};
  // A tile's seven seams follow each other in the order of `axes`.
  for (int earlier = 1; earlier <= axes; ++earlier) {
    seam.offset += seam.values();
    seam.box = BoxOf(place, &Segment::core);
    for (int bit = 1; const auto axis : kAxes) {
      const bool shared = (earlier & std::exchange(bit, 2 * bit)) != 0;
      seam.tiles.*axis = shared ? 2 : 1;
      if (!shared) continue;
      seam.box.extent.*axis = place.*axis == 0 ? 0 : overlap_;
      seam.box.origin.*axis -= seam.box.extent.*axis;
    }
  }
  return seam;
}

std::vector<Seam> TilePlan::seams(int64_t slab, int64_t index) const {
  const Extent place = PlaceOf(slab, index);
  const Extent counts{std::ssize(x_.segments), std::ssize(y_.segments), slabs()};
  std::vector<Seam> seams;
  // A seam above this tile is one below a neighbour. `above` has a bit for each such axis.
  for (int above = 0; above < 8; ++above) {
    const Extent up{above & 1, above >> 1 & 1, above >> 2};
    const Extent last{place.x + up.x, place.y + up.y, place.z + up.z};
    if (last.x == counts.x || last.y == counts.y || last.z == counts.z) continue;
    for (int axes = 1; axes < 8; ++axes) {
      if ((axes & above) != above) continue;
      Seam seam = SeamBelow(last, axes);
      seam.place = seam.tiles.voxels() - 1 - Box{{}, seam.tiles}.IndexOf(up);
      if (seam.box.voxels() > 0) seams.push_back(seam);
    }
  }
  return seams;
}

int64_t TilePlan::SlabsWithin(int64_t slices) const {
  const auto within = [&](const Segment& z) { return z.whole.begin + z.whole.size <= slices; };
  return std::ranges::partition_point(z_.segments, within) - z_.segments.begin();
}

int64_t TilePlan::SlicesFinishedBy(int64_t slabs) const {
  if (slabs == 0) return 0;
  const Interval& core = z_.segments[slabs - 1].core;
  return core.begin + core.size;
}

}  // namespace stillvox
