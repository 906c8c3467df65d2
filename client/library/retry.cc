#include "client/library/retry.h"

#include <algorithm>
#include <utility>

namespace stillvox::client {

std::optional<absl::Duration> RetryState::AfterFailure(const Attempt& attempt, absl::Time now,
                                                       bool untried, double jitter) {
  // CANCELLED here is a server that shut down: the caller's own cancellation never gets this far.
  const bool transient = absl::IsUnavailable(attempt.status) || absl::IsDataLoss(attempt.status) ||
                         absl::IsCancelled(attempt.status);
  if (!transient || ++attempts_ >= policy_.max_attempts) return std::nullopt;
  if (attempt.accepted && ++runs_ >= policy_.max_runs) return std::nullopt;
  if (attempt.pushback) {
    if (*attempt.pushback < absl::ZeroDuration()) return std::nullopt;
    soonest_hint_ = std::min(*attempt.pushback, soonest_hint_.value_or(absl::InfiniteDuration()));
  }
  if (attempt.accepted || attempt.pushback) last_answer_ = now;
  if (untried) return absl::ZeroDuration();

  const absl::Duration backoff = std::min(backoff_, policy_.max_backoff);
  backoff_ = backoff * 2;
  if (const auto hint = std::exchange(soonest_hint_, std::nullopt)) {
    // Never before the hint, and ever later if the hints keep proving too hopeful.
    const absl::Duration wait = *hint + backoff * jitter;
    last_answer_ = now + wait;
    return wait;
  }
  const absl::Duration patience = last_answer_ + policy_.unreachable_timeout - now;
  if (patience <= absl::ZeroDuration()) return std::nullopt;
  return std::min(backoff * (0.5 + jitter / 2), patience);
}

}  // namespace stillvox::client
