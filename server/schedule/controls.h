// The rules of a job's noise controls: one sigma for each volume, coils, g-factor and sigma scale.
#ifndef STILLVOX_SERVER_SCHEDULE_CONTROLS_H_
#define STILLVOX_SERVER_SCHEDULE_CONTROLS_H_

#include "absl/status/status.h"
#include "server/schedule/job_spec.h"
#include "server/schedule/signature.h"

namespace stillvox {

// INVALID_ARGUMENT names a control that is out of range, contradicts another field, or that the
// model would ignore. The spec's channels and frames are at least 1.
absl::Status CheckControls(const JobSpec& spec, const Signature& signature);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_SCHEDULE_CONTROLS_H_
