// Puts a run's images into one array, and takes them out of its result.
#ifndef STILLVOX_CLIENT_CLI_BIDS_STACK_H_
#define STILLVOX_CLIENT_CLI_BIDS_STACK_H_

#include <utility>
#include <vector>

#include "stillvox/job.h"

namespace stillvox::client::bids {

// The arrays have one shape, and are all real or all complex. The echo varies faster than the
// frame, so that every stretch into which a long series is cut has all echoes.
Output StackEchoes(const std::vector<ArrayView>& echoes);
Output EchoOf(const Output& stack, size_t echo, size_t echoes);

Output JoinParts(const ArrayView& real, const ArrayView& imaginary);
// 0 is the real part, and 1 the imaginary one.
Output PartOf(const Output& complex, size_t part);

}  // namespace stillvox::client::bids

#endif  // STILLVOX_CLIENT_CLI_BIDS_STACK_H_
