#include "client/library/retry.h"

#include <gtest/gtest.h>

#include <vector>

namespace stillvox::client {
namespace {

// The waits, in milliseconds, of a call whose every attempt ends the same way.
std::vector<int64_t> Waits(const RetryPolicy& policy, const Attempt& attempt, double jitter) {
  absl::Time now = absl::UnixEpoch();
  RetryState state(policy, now);
  std::vector<int64_t> waits;
  while (const auto wait = state.AfterFailure(attempt, now, false, jitter)) {
    waits.push_back(absl::ToInt64Milliseconds(*wait));
    now += *wait;
  }
  return waits;
}

using Ms = std::vector<int64_t>;
const absl::Status kUnavailable = absl::UnavailableError("");

TEST(RetryTest, BacksOffUntilTheServerCountsAsUnreachable) {
  EXPECT_EQ(Waits({}, {kUnavailable}, 1), (Ms{100, 200, 400, 800, 500}));
  EXPECT_EQ(Waits({}, {kUnavailable}, 0), (Ms{50, 100, 200, 400, 800, 450}));
}

TEST(RetryTest, NeverReturnsBeforeTheHint) {
  const RetryPolicy policy{.max_attempts = 5, .max_backoff = absl::Milliseconds(300)};
  const Attempt busy{.status = kUnavailable, .pushback = absl::Seconds(7)};
  EXPECT_EQ(Waits(policy, busy, 0), (Ms{7000, 7000, 7000, 7000}));
  EXPECT_EQ(Waits(policy, busy, 1), (Ms{7100, 7200, 7300, 7300}));
  EXPECT_EQ(Waits({}, {.status = kUnavailable, .pushback = absl::Milliseconds(-1)}, 1), Ms{});
}

TEST(RetryTest, CapsTheRunsOfAJobThatKillsServers) {
  EXPECT_EQ(Waits({}, {.status = kUnavailable, .accepted = true}, 1), (Ms{100, 200}));
  EXPECT_EQ(Waits({}, {absl::ResourceExhaustedError("")}, 1), Ms{});
}

TEST(RetryTest, TriesEveryAddressAndThenHeedsTheSoonestHint) {
  RetryState state({}, absl::UnixEpoch());
  const Attempt busy{.status = kUnavailable, .pushback = absl::Seconds(3)};
  EXPECT_EQ(state.AfterFailure(busy, absl::UnixEpoch(), true, 0), absl::ZeroDuration());
  EXPECT_EQ(state.AfterFailure({kUnavailable}, absl::UnixEpoch(), false, 0), absl::Seconds(3));
}

}  // namespace
}  // namespace stillvox::client
