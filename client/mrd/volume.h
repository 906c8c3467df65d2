#ifndef STILLVOX_CLIENT_MRD_VOLUME_H_
#define STILLVOX_CLIENT_MRD_VOLUME_H_

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/mrd/parcel.h"
#include "stillvox/job.h"

namespace stillvox::client::mrd {

// What is added to an image's series index for the further series.
inline constexpr uint16_t kOriginalSeries = 1000;
inline constexpr uint16_t kNoiseMapSeries = 2000;

// Stacks a volume's images, has `denoise` run the job, and returns the messages to send back. The
// job holds voxels, their size and their g-factor, and nothing else from the images.
absl::StatusOr<std::vector<std::string>> DenoiseVolume(
    const Parcel& volume, absl::FunctionRef<absl::StatusOr<Result>(const Job&)> denoise);

// Messages that go back unchanged, but for the attribute that stops a scanner from turning images.
std::vector<std::string> AsTheyCame(std::vector<std::string> messages);

}  // namespace stillvox::client::mrd

#endif  // STILLVOX_CLIENT_MRD_VOLUME_H_
