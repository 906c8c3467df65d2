// Finds each phase's magnitude, in its own series or in the one that was acquired with it.
#ifndef STILLVOX_CLIENT_DICOM_PHASE_PAIRS_H_
#define STILLVOX_CLIENT_DICOM_PHASE_PAIRS_H_

#include <map>
#include <span>
#include <vector>

#include "client/dicom/plan.h"

namespace stillvox::client::dicom {

// Series that are denoised together: one, or a magnitude series and then its phase series.
struct Batch {
  std::vector<SeriesPlan*> plans;
  // For each magnitude that has one, the phase of the same slices and volumes.
  std::map<const Stack*, const Stack*> phases;
};

// Each plan is in one batch.
std::vector<Batch> PairPhases(std::span<SeriesPlan> plans);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_PHASE_PAIRS_H_
