#include "client/dicom/phase_pairs.h"

#include <algorithm>
#include <cmath>

namespace stillvox::client::dicom {
namespace {

bool IsPhase(const Stack& stack) { return stack.first().type.component == Component::kPhase; }

bool Match(const Stack& magnitude, const Stack& phase) {
  constexpr double kMaxMillimetres = 0.1;
  const auto same = [](const Member& a, const Member& b) {
    return Parallel(a.slice->plane, b.slice->plane) && SameEcho(*a.slice, *b.slice) &&
           a.slice->time_point == b.slice->time_point &&
           Distance(a.slice->plane.position, b.slice->plane.position) < kMaxMillimetres;
  };
  const ImageType& type = magnitude.first().type;
  return type.component <= Component::kMagnitude && type.dixon == phase.first().type.dixon &&
         std::ranges::equal(magnitude.members, phase.members, same);
}

// Adds the pairs that `phases` has with the batch's first series, and says whether there were any.
bool AddPairs(const SeriesPlan& phases, Batch& batch) {
  const size_t before = batch.phases.size();
  for (const Stack& phase : phases.stacks) {
    if (!IsPhase(phase)) continue;
    for (const Stack& magnitude : batch.plans[0]->stacks) {
      if (Match(magnitude, phase) && batch.phases.emplace(&magnitude, &phase).second) break;
    }
  }
  return batch.phases.size() > before;
}

// A repeat of the scan has the same slices and echoes, and other noise.
bool AcquiredTogether(const SeriesPlan& magnitudes, const SeriesPlan& phases) {
  constexpr double kMaxSeconds = 0.5;
  const Member& a = magnitudes.stacks[0].members[0];
  const Member& b = phases.stacks[0].members[0];
  if (a.instance->study_uid != b.instance->study_uid ||
      a.instance->frame_of_reference != b.instance->frame_of_reference ||
      std::abs(a.slice->acquisition_time - b.slice->acquisition_time) > kMaxSeconds) {
    return false;
  }
  // Where the times have been erased, only the numbers tell.
  return a.slice->acquisition_time > 0 ||
         a.instance->series_number.value_or(0) + int64_t{1} == b.instance->series_number;
}

}  // namespace

std::vector<Batch> PairPhases(std::span<SeriesPlan> plans) {
  const auto only_phases = [](const SeriesPlan& plan) {
    return !plan.stacks.empty() && std::ranges::all_of(plan.stacks, IsPhase);
  };
  std::vector<Batch> batches(plans.size());
  for (size_t i = 0; i < plans.size(); ++i) {
    batches[i].plans = {&plans[i]};
    AddPairs(plans[i], batches[i]);
  }
  for (size_t i = 0; i < plans.size(); ++i) {
    if (!only_phases(plans[i])) continue;
    // The nearest series first, and of two the earlier. An index below zero wraps past the end.
    for (size_t step = 2; step < 2 * plans.size(); ++step) {
      const size_t j = step % 2 == 0 ? i - step / 2 : i + step / 2;
      if (j < plans.size() && !plans[j].stacks.empty() && !only_phases(plans[j]) &&
          AcquiredTogether(plans[j], plans[i]) && AddPairs(plans[i], batches[j])) {
        batches[j].plans.push_back(&plans[i]);
        batches[i].plans.clear();
        break;
      }
    }
  }
  std::erase_if(batches, [](const Batch& batch) { return batch.plans.empty(); });
  return batches;
}

}  // namespace stillvox::client::dicom
