#include "client/dicom/plan.h"

#include <algorithm>
#include <cmath>

#include "client/library/errors.h"

namespace stillvox::client::dicom {
namespace {

bool IsLocaliser(const std::vector<Member>& members) {
  // A "functional localiser" is a time series, and a cine may have several planes.
  constexpr int kMaxRepeats = 4;
  constexpr size_t kMaxImagesInTwoPlanes = 12;
  std::vector<Vector> normals;
  int repeats = 0;
  for (const Member& member : members) {
    const Plane& plane = member.slice->plane;
    repeats += plane == members[0].slice->plane ||
               (member.slice->in_stack_position == 1 && Parallel(plane, members[0].slice->plane));
    const auto angle = [&](const Vector& normal) { return std::abs(Dot(normal, plane.Normal())); };
    if (normals.size() <= 3 &&
        std::ranges::all_of(normals, [&](const Vector& normal) { return angle(normal) < 0.99; })) {
      normals.push_back(plane.Normal());
    }
  }
  if (repeats > kMaxRepeats) return false;
  if (members[0].instance->named_localiser) return true;
  for (size_t i = 0; i < normals.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      if (std::abs(Dot(normals[i], normals[j])) > 0.5) return false;
    }
  }
  return normals.size() == 3 || (normals.size() == 2 && members.size() <= kMaxImagesInTwoPlanes);
}

// A slice may be missing from its stack because its header is wrong.
std::string NameOddSize(const std::vector<Member>& members) {
  std::map<std::pair<int, int>, std::vector<const Instance*>> sizes;
  for (const auto [instance, slice] : members) {
    sizes[{slice->plane.width, slice->plane.height}].push_back(instance);
  }
  if (sizes.size() == 1) return "";
  const auto rarest =
      std::ranges::min_element(sizes, {}, [](const auto& size) { return size.second.size(); });
  return absl::StrCat("; ", rarest->second[0]->path, ": its size differs from the others'");
}

void AddWarnings(const std::vector<Member>& all, SeriesPlan& plan) {
  if (std::ranges::any_of(plan.stacks, &Stack::cut)) {
    plan.warnings.emplace_back(
        "its slices are unevenly spaced, or some are missing; each evenly spaced run is denoised "
        "on its own");
  }
  if (all[0].instance->tiles_guessed) {
    plan.warnings.emplace_back(
        "its mosaics have lost their number of slices, and are cut by their acquisition matrix");
  }
  if (const int announced = all[0].instance->announced_slices; announced > std::ssize(all)) {
    plan.warnings.push_back(absl::StrCat("it has ", all.size(), " of the ", announced,
                                         " slices that its header announces; the outer ones may ",
                                         "be missing"));
  }
  if (std::ranges::any_of(all,
                          [](const Member& member) { return member.instance->format.lossy; })) {
    plan.warnings.emplace_back("it was compressed with loss, which has changed its noise");
  }
}

}  // namespace

SeriesPlan PlanSeries(const Series& series, bool take_derived) {
  SeriesPlan plan{.series = &series};
  std::vector<Member> all;
  for (const Instance& instance : series.instances) {
    if (!instance.damage.ok()) {
      plan.incomplete = Invalid("one of its files is damaged");
      return plan;
    }
    if (instance.left_out != nullptr) continue;
    for (const Slice& slice : instance.slices) all.push_back({&instance, &slice});
  }
  // Where no directions were kept, the isotropic images are the scan.
  const bool has_directions = std::ranges::any_of(
      all, [](const Member& member) { return member.slice->weighting == Weighting::kDirectional; });
  std::vector<Member> scans;
  for (const Member& member : all) {
    const Reason* reason = member.slice->type.not_a_scan;
    if (has_directions && member.slice->weighting == Weighting::kIsotropic) reason = &kTrace;
    if (reason == nullptr || (reason == &kDerived && take_derived)) {
      scans.push_back(member);
    } else {
      plan.set_aside[member.slice] = reason;
    }
  }
  if (scans.empty()) return plan;
  if (IsLocaliser(scans)) {
    for (const Member& member : scans) plan.set_aside[member.slice] = &kLocaliser;
    return plan;
  }
  absl::StatusOr<std::vector<Stack>> stacks = BuildStacks(scans);
  if (!stacks.ok()) {
    plan.incomplete = Invalid(stacks.status().message(), NameOddSize(scans));
    return plan;
  }
  plan.stacks = *std::move(stacks);
  AddWarnings(all, plan);
  return plan;
}

}  // namespace stillvox::client::dicom
