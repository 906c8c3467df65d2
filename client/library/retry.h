#ifndef STILLVOX_CLIENT_LIBRARY_RETRY_H_
#define STILLVOX_CLIENT_LIBRARY_RETRY_H_

#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "stillvox/options.h"

namespace stillvox::client {

// How one try at a call ended.
struct Attempt {
  absl::Status status;
  bool accepted = false;
  // The server's hint of when to come back. Negative means never.
  std::optional<absl::Duration> pushback;
};

// Applies a RetryPolicy to one call. It reads no clock and draws no random number.
class RetryState {
 public:
  RetryState(const RetryPolicy& policy, absl::Time start)
      : policy_(policy), last_answer_(start), backoff_(policy.initial_backoff) {}

  // The wait before the next attempt, or nothing if the call is to fail. `untried` says that an
  // address remains which has not been tried since the last wait; `jitter` is from 0 to 1.
  std::optional<absl::Duration> AfterFailure(const Attempt& attempt, absl::Time now, bool untried,
                                             double jitter);

 private:
  const RetryPolicy policy_;
  int attempts_ = 0;
  int runs_ = 0;
  absl::Time last_answer_;
  absl::Duration backoff_;
  std::optional<absl::Duration> soonest_hint_;  // Since the last wait.
};

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_LIBRARY_RETRY_H_
