#ifndef STILLVOX_CLIENT_NODE_CLOCK_H_
#define STILLVOX_CLIENT_NODE_CLOCK_H_

#include <algorithm>
#include <chrono>
#include <cmath>
#include <stop_token>

#include "absl/time/clock.h"

namespace stillvox::client::node {

// How often the node's threads look for work, and for a stop request.
inline constexpr absl::Duration kTick = absl::Milliseconds(100);

// A time that setting the system's clock does not move.
inline absl::Time Now() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

inline void Pause(absl::Duration time, const std::stop_token& stop) {
  for (const absl::Time end = Now() + time; !stop.stop_requested() && Now() < end;) {
    absl::SleepFor(kTick);
  }
}

// A second after the first failure, and twice as long after each further one.
inline absl::Duration Backoff(int failures, absl::Duration longest) {
  return std::min(absl::Seconds(std::exp2(std::min(failures - 1, 30))), longest);
}

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_CLOCK_H_
