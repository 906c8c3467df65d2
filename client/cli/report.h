#ifndef STILLVOX_CLIENT_CLI_REPORT_H_
#define STILLVOX_CLIENT_CLI_REPORT_H_

#include <string>

#include "absl/status/statusor.h"
#include "client/formats/image.h"
#include "stillvox/job.h"

namespace stillvox::client {

// A PNG of the input, result, residual and noise map, in three planes through the middle of the
// first volume. A joint job shows a typical volume, and the residual's root mean square over all.
// Complex images show their magnitude. `result` must have the output "sigma".
absl::StatusOr<std::string> DrawReport(const Image& input, const Result& result);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_CLI_REPORT_H_
