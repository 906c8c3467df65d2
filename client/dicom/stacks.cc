#include "client/dicom/stacks.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <span>
#include <tuple>

#include "absl/strings/str_format.h"
#include "client/library/errors.h"

namespace stillvox::client::dicom {
namespace {

// Positions are rounded, by some scanners to a tenth of a millimetre.
constexpr double kSamePlace = 0.02;
constexpr double kSpacingTolerance = 0.15;

struct Placed {
  Member member;
  const Plane* plane = nullptr;
  double height = 0;  // Along the normal.
};

// The images of one slice.
using Place = std::span<Placed>;

bool Alike(const Plane& a, const Plane& b, double angle) {
  return a.width == b.width && a.height == b.height &&
         std::abs(a.spacing[0] - b.spacing[0]) < 1e-3 * a.spacing[0] &&
         std::abs(a.spacing[1] - b.spacing[1]) < 1e-3 * a.spacing[1] &&
         Distance(a.along_row, b.along_row) < angle &&
         Distance(a.along_column, b.along_column) < angle;
}

// Prospective motion correction moves each volume a little. Where a file holds volumes, its slices
// take the planes of the first volume.
std::vector<Placed> FollowMotion(const std::vector<Member>& members) {
  constexpr double kMaxAngle = 0.15;
  constexpr double kMaxShift = 30;
  std::map<std::pair<std::string_view, int>, Member> first;
  std::vector<Placed> placed;
  for (const Member& member : members) {
    const Slice& slice = *member.slice;
    const Plane* plane = &slice.plane;
    if (slice.in_stack_position > 0) {
      const Member& origin =
          first.try_emplace({slice.stack_id, slice.in_stack_position}, member).first->second;
      const bool tile = member.instance->format.frames == 1 && member.instance->slices.size() > 1;
      if ((tile || slice.time_point != origin.slice->time_point) &&
          member.instance->slices.size() > 1 && Alike(*plane, origin.slice->plane, kMaxAngle) &&
          Distance(plane->position, origin.slice->plane.position) < kMaxShift) {
        plane = &origin.slice->plane;
      }
    }
    placed.push_back({member, plane});
  }
  return placed;
}

bool InOneStack(const Placed& a, const Placed& b) {
  const auto kind = [](const Placed& image) {
    const Slice& slice = *image.member.slice;
    return std::tuple(std::max(slice.type.component, Component::kMagnitude), slice.type.dixon,
                      std::string_view(slice.stack_id));
  };
  if (!Parallel(*a.plane, *b.plane) || kind(a) != kind(b)) return false;
  // The stations of a whole-body scan lie side by side.
  const Plane& plane = *a.plane;
  const Vector shift = AddScaled(b.plane->position, -1, plane.position);
  return std::abs(Dot(shift, plane.along_row)) < 0.2 * plane.width * plane.spacing[0] &&
         std::abs(Dot(shift, plane.along_column)) < 0.2 * plane.height * plane.spacing[1];
}

std::vector<Place> FindPlaces(std::vector<Placed>& images) {
  const Vector normal = images[0].plane->Normal();
  for (Placed& image : images) image.height = Dot(image.plane->position, normal);
  std::ranges::stable_sort(images, {}, &Placed::height);
  std::vector<Place> places;
  for (auto start = images.begin(); start != images.end();) {
    const double limit =
        start->height + std::max(kSamePlace, 0.05 * start->member.slice->thickness);
    const auto end = std::find_if(start, images.end(),
                                  [&](const Placed& image) { return image.height > limit; });
    std::ranges::stable_sort(places.emplace_back(start, end), {}, [](const Placed& image) {
      const Member& member = image.member;
      return std::tie(member.slice->echo_time, member.slice->order, member.instance->uid);
    });
    start = end;
  }
  return places;
}

double Gap(std::span<const Place> places, size_t i) {
  return places[i + 1][0].height - places[i][0].height;
}

bool Near(double gap, double spacing) {
  return std::abs(gap - spacing) <= kSpacingTolerance * spacing;
}

// How many slices would fill the gap evenly.
int64_t MissingIn(double gap, double spacing) {
  const double steps = std::round(gap / spacing);
  return steps >= 2 && Near(gap - (steps - 1) * spacing, spacing) ? std::llround(steps) - 1 : 0;
}

bool NumbersHaveHoles(std::span<const Place> places) {
  std::set<int64_t> numbers;
  for (const Place& place : places) {
    for (const Placed& image : place) numbers.insert(image.member.instance->number.value_or(0));
  }
  return *numbers.rbegin() - *numbers.begin() >= std::ssize(numbers);
}

absl::Status CheckNoGap(std::span<const Place> places) {
  if (places.size() < 2) return absl::OkStatus();
  std::vector<double> gaps(places.size() - 1);
  for (size_t i = 0; i < gaps.size(); ++i) gaps[i] = Gap(places, i);
  std::vector<double> sorted = gaps;
  std::ranges::sort(sorted);
  std::vector<double> spacings = {sorted[(sorted.size() - 1) / 2], sorted[0]};
  // Half of an interleaved scan is evenly spaced. The header's spacing alone is too often wrong.
  if (const Slice& slice = *places[0][0].member.slice;
      slice.nominal_spacing > std::max(kSamePlace, 0.45 * slice.thickness) &&
      NumbersHaveHoles(places)) {
    spacings.push_back(slice.nominal_spacing);
  }
  for (const double spacing : spacings) {
    for (size_t i = 0; i < gaps.size(); ++i) {
      const int64_t missing = MissingIn(gaps[i], spacing);
      if (missing == 0) continue;
      return Invalid(absl::StrFormat(
          "%s missing between %s and %s, which are %.4g mm apart where the spacing is %.4g mm",
          missing == 1 ? "a slice is" : absl::StrCat(missing, " slices are"),
          places[i][0].member.instance->path, places[i + 1][0].member.instance->path, gaps[i],
          spacing));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSameImages(std::span<const Place> places) {
  const auto describe = [](const Place& place) {
    return absl::StrFormat("the slice at %.4g mm (%s)", place[0].height,
                           place[0].member.instance->path);
  };
  const auto [fewest, most] = std::ranges::minmax_element(places, {}, &Place::size);
  if (fewest->size() != most->size()) {
    return Invalid("a slice is missing or duplicated in some volume: ", describe(*fewest), " has ",
                   fewest->size(), " of the ", most->size(), " images that ", describe(*most),
                   " has");
  }
  for (const Place& place : places) {
    size_t same_times = 0;
    bool same_echoes = true;
    for (size_t i = 0; i < place.size(); ++i) {
      same_echoes &= SameEcho(*place[i].member.slice, *places[0][i].member.slice);
      same_times += place[i].member.slice->time_point == places[0][i].member.slice->time_point;
    }
    // Time points that share nothing are counted through the slices.
    if (!same_echoes || (same_times > 0 && same_times < place.size())) {
      return Invalid("slices are missing: ", describe(place), " has other ",
                     same_echoes ? "time points" : "echoes", " than ", describe(places[0]));
    }
  }
  return absl::OkStatus();
}

Stack MakeStack(std::span<const Place> places, bool cut) {
  Stack stack{.depth = places.size(), .cut = cut};
  for (size_t volume = 0; volume < places[0].size(); ++volume) {
    for (const Place& place : places) stack.members.push_back(place[volume].member);
  }
  const Slice& first = stack.first();
  stack.spacing = places.size() > 1           ? (places.back()[0].height - places[0][0].height) /
                                                    static_cast<double>(places.size() - 1)
                  : first.nominal_spacing > 0 ? first.nominal_spacing
                                              : first.thickness;
  return stack;
}

}  // namespace

bool Parallel(const Plane& a, const Plane& b) { return Alike(a, b, 2e-3); }

bool SameEcho(const Slice& a, const Slice& b) {
  return std::abs(a.echo_time - b.echo_time) <= 0.01 * std::abs(a.echo_time);
}

absl::StatusOr<std::vector<Stack>> BuildStacks(const std::vector<Member>& members) {
  std::vector<std::vector<Placed>> groups;
  for (const Placed& image : FollowMotion(members)) {
    const auto group = std::find_if(groups.rbegin(), groups.rend(),
                                    [&](const auto& other) { return InOneStack(other[0], image); });
    (group == groups.rend() ? groups.emplace_back() : *group).push_back(image);
  }
  std::vector<Stack> stacks;
  for (std::vector<Placed>& group : groups) {
    const std::vector<Place> places = FindPlaces(group);
    ABSL_RETURN_IF_ERROR(CheckNoGap(places));
    ABSL_RETURN_IF_ERROR(CheckSameImages(places));
    for (std::span rest = places; !rest.empty();) {
      size_t depth = std::min<size_t>(2, rest.size());
      while (depth < rest.size() && Near(Gap(rest, depth - 1), Gap(rest, 0))) ++depth;
      // A lone slice does not take the first of the next slab.
      if (depth == 2 && rest.size() > 2 && Gap(rest, 1) < Gap(rest, 0)) depth = 1;
      stacks.push_back(MakeStack(rest.first(depth), depth < places.size()));
      rest = rest.subspan(depth);
    }
  }
  return stacks;
}

}  // namespace stillvox::client::dicom
