#include "server/schedule/memory_budget.h"

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

namespace stillvox {
namespace {

int SizeClass(int64_t bytes) { return std::bit_width(static_cast<uint64_t>(bytes)); }

}  // namespace

bool MemoryBudget::MayPass(const Waiter& waiter, int64_t bytes) const {
  const int64_t passing = waiter.passed_by + bytes;
  if (passing + waiter.bytes <= ordinary_capacity()) return true;
  const int64_t earlier = ordinary_bytes_ - waiter.passed_by;
  const bool waits_anyway = (earlier > 0 && earlier + waiter.bytes > ordinary_capacity()) ||
                            earlier + express_bytes_ + waiter.bytes > capacity_;
  return waits_anyway && passing <= capacity_ / 8;
}

bool MemoryBudget::TryGrant(const Waiter& request, size_t ahead) {
  if (reserved() + request.bytes > capacity_) return false;
  const std::span<Waiter> earlier = std::span(waiters_).first(ahead);

  // A waiter that needs the urgent share too would starve if urgent jobs kept taking it.
  const bool share_is_wanted = std::ranges::any_of(earlier, [&](const Waiter& waiter) {
    return waiter.bytes > ordinary_capacity() && ordinary_bytes_ == waiter.passed_by;
  });
  if (request.urgent && !share_is_wanted && express_bytes_ + request.bytes <= express_capacity()) {
    express_bytes_ += request.bytes;
    grants_[request.ticket] = {request.bytes, true};
    return true;
  }

  if (ordinary_bytes_ > 0 && ordinary_bytes_ + request.bytes > ordinary_capacity()) return false;
  for (const Waiter& waiter : earlier) {
    if (!MayPass(waiter, request.bytes)) return false;
  }
  Grant grant{request.bytes, false};
  for (Waiter& waiter : earlier) {
    waiter.passed_by += request.bytes;
    grant.passed.push_back(waiter.ticket);
  }
  ordinary_bytes_ += request.bytes;
  grants_[request.ticket] = std::move(grant);
  return true;
}

MemoryBudget::Answer MemoryBudget::Request(Ticket ticket, int64_t bytes, bool urgent) {
  const Waiter request{ticket, bytes, urgent};
  if (TryGrant(request, waiters_.size())) return Answer::kGranted;
  const bool place_is_taken = std::ranges::any_of(waiters_, [&](const Waiter& waiter) {
    return waiter.urgent == urgent && SizeClass(waiter.bytes) == SizeClass(bytes);
  });
  if (place_is_taken) return Answer::kRefused;
  waiters_.push_back(request);
  return Answer::kWaiting;
}

std::vector<MemoryBudget::Ticket> MemoryBudget::Release(Ticket ticket) {
  if (const auto node = grants_.extract(ticket)) {
    const Grant& grant = node.mapped();
    (grant.express ? express_bytes_ : ordinary_bytes_) -= grant.bytes;
    for (Waiter& waiter : waiters_) {
      if (std::ranges::count(grant.passed, waiter.ticket) > 0) waiter.passed_by -= grant.bytes;
    }
  } else {
    std::erase_if(waiters_, [&](const Waiter& waiter) { return waiter.ticket == ticket; });
  }

  std::vector<Ticket> granted;
  for (size_t i = 0; i < waiters_.size();) {
    if (TryGrant(waiters_[i], i)) {
      granted.push_back(waiters_[i].ticket);
      waiters_.erase(waiters_.begin() + i);
    } else {
      ++i;
    }
  }
  return granted;
}

}  // namespace stillvox
