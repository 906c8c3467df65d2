// Puts what happened into words.
#ifndef STILLVOX_CLIENT_DICOM_OUTCOMES_H_
#define STILLVOX_CLIENT_DICOM_OUTCOMES_H_

#include <string>
#include <vector>

#include "client/dicom/denoise_stack.h"
#include "client/dicom/folder.h"
#include "client/dicom/plan.h"

namespace stillvox::client::dicom {

// One for each damaged file, and one for each reason why files are left out. `series` is null for
// files that belong to none.
std::vector<Outcome> DescribeFiles(const std::vector<Instance>& instances, const Series* series);

// One for each reason why slices are set aside, in a series that has no result.
std::vector<Outcome> DescribeLeftOut(const SeriesPlan& plan);

Outcome DescribeFailure(const Series& series, std::string cause, const absl::Status& error);

Outcome DescribeResult(const SeriesPlan& plan, const std::vector<const StackResult*>& results,
                       const std::string& folder, std::vector<std::string> files);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_OUTCOMES_H_
