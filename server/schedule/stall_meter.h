#ifndef STILLVOX_SERVER_SCHEDULE_STALL_METER_H_
#define STILLVOX_SERVER_SCHEDULE_STALL_METER_H_

#include <algorithm>
#include <cstdint>

#include "server/schedule/time.h"

namespace stillvox {

struct StallRule {
  Seconds timeout{30};
  int64_t min_bytes_per_second = 32 << 10;
};

// Tells a slow client from a stalled one. Waiting for the client uses up its allowance, and each
// byte that it moves earns some back, so that silence and a trickle both run out.
class StallMeter {
 public:
  StallMeter(const StallRule& rule, Time now) : rule_(rule), left_(rule.timeout), last_(now) {}

  void Moved(int64_t bytes) { left_ = std::min(rule_.timeout, left_ + Worth(bytes)); }

  // Accounts for the time since the last call.
  void Advance(Time now, bool waiting_for_client) {
    if (waiting_for_client && now > last_) left_ -= now - last_;
    last_ = std::max(last_, now);
  }

  // Whether the allowance is spent even if `unseen` more bytes have moved.
  bool Spent(int64_t unseen = 0) const { return left_ + Worth(unseen) < Seconds::zero(); }

 private:
  Seconds Worth(int64_t bytes) const {
    return Seconds(static_cast<double>(bytes) / rule_.min_bytes_per_second);
  }

  StallRule rule_;
  Seconds left_;
  Time last_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_SCHEDULE_STALL_METER_H_
