// Decides what of a series is denoised.
#ifndef STILLVOX_CLIENT_DICOM_PLAN_H_
#define STILLVOX_CLIENT_DICOM_PLAN_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/dicom/catalogue.h"
#include "client/dicom/stacks.h"

namespace stillvox::client::dicom {

// It points into its series.
struct SeriesPlan {
  const Series* series = nullptr;
  // Why the series cannot be stacked. There are then no stacks.
  absl::Status incomplete;
  std::vector<Stack> stacks;
  // The slices that are in no stack, each with its reason.
  std::map<const Slice*, const Reason*> set_aside;
  std::vector<std::string> warnings;
};

// With `take_derived`, images are not set aside only for being marked as derived.
SeriesPlan PlanSeries(const Series& series, bool take_derived);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_PLAN_H_
