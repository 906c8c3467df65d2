#ifndef STILLVOX_SERVER_SCHEDULE_MEMORY_BUDGET_H_
#define STILLVOX_SERVER_SCHEDULE_MEMORY_BUDGET_H_

#include <cstdint>
#include <map>
#include <vector>

namespace stillvox {

// Decides which jobs get their bytes: all of them or none.
//
// A job that does not fit is refused, except that one job of each size class may wait. Later jobs
// pass it if it will still fit once the earlier ones have ended. Up to an eighth of the budget of
// others may pass while it has to wait for the earlier ones anyway. So small jobs neither starve a
// large one nor stand still behind it. An eighth is kept for urgent jobs. Not thread-safe.
class MemoryBudget {
 public:
  using Ticket = uint64_t;
  enum class Answer { kGranted, kWaiting, kRefused };

  explicit MemoryBudget(int64_t capacity) : capacity_(capacity) {}

  // `ticket` is new, and `bytes` is from 1 to the capacity.
  Answer Request(Ticket ticket, int64_t bytes, bool urgent);

  // Ends a grant or a wait. Returns the waiting tickets that are granted as a result.
  std::vector<Ticket> Release(Ticket ticket);

  int64_t reserved() const { return ordinary_bytes_ + express_bytes_; }
  int64_t waiting() const { return std::ssize(waiters_); }

 private:
  struct Grant {
    int64_t bytes;
    // Whether it comes from the share of urgent jobs.
    bool express;
    // The waiters that it has passed.
    std::vector<Ticket> passed;
  };

  struct Waiter {
    Ticket ticket;
    int64_t bytes;
    bool urgent;
    // The bytes held by the jobs that have passed it.
    int64_t passed_by = 0;
  };

  int64_t express_capacity() const { return capacity_ / 8; }
  int64_t ordinary_capacity() const { return capacity_ - express_capacity(); }
  bool MayPass(const Waiter& waiter, int64_t bytes) const;
  // Grants the request if it may pass the first `ahead` waiters.
  bool TryGrant(const Waiter& request, size_t ahead);

  const int64_t capacity_;
  int64_t ordinary_bytes_ = 0;
  int64_t express_bytes_ = 0;
  std::map<Ticket, Grant> grants_;
  std::vector<Waiter> waiters_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_SCHEDULE_MEMORY_BUDGET_H_
