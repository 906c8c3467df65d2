#include "server/engine/job_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace stillvox {
namespace {

// Locking more at once would hold up a worker for seconds.
constexpr int64_t kMostLockedBytes = int64_t{4} << 30;

// Sixteen sizes to the octave, so that similar jobs can use each other's blocks.
int64_t BlockSize(int64_t bytes) {
  const auto octave = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)));
  const int64_t step = std::clamp<int64_t>(octave / 16, 16 << 10, 16 << 20);
  return (bytes + step - 1) / step * step;
}

}  // namespace

JobMemory::JobMemory(int64_t capacity, Clock clock)
    : capacity_(capacity), clock_(std::move(clock)), budget_(capacity) {}

JobMemory::~JobMemory() {
  Evict([](const Block&) { return true; });
}

std::unique_ptr<JobMemory::Lease> JobMemory::Request(int64_t bytes, bool urgent,
                                                     std::function<void()> on_granted) {
  bytes = std::min(BlockSize(bytes), capacity_);
  const std::lock_guard lock(mutex_);
  const MemoryBudget::Ticket ticket = ++last_ticket_;
  const MemoryBudget::Answer answer = budget_.Request(ticket, bytes, urgent);
  if (answer == MemoryBudget::Answer::kRefused) return nullptr;
  if (answer == MemoryBudget::Answer::kWaiting) waiting_[ticket] = on_granted;
  return std::make_unique<Lease>(*this, ticket, bytes, std::move(on_granted));
}

void JobMemory::Evict(const std::function<bool(const Block&)>& should, const Lease* lease) {
  std::unique_lock lock(mutex_);
  std::erase_if(evictions_, [](const std::future<void>& eviction) {
    return eviction.wait_for(Seconds::zero()) == std::future_status::ready;
  });
  std::vector<Block> blocks;
  while (!kept_.empty() && should(kept_.front())) {
    kept_bytes_ -= std::ssize(kept_.front().bytes);
    blocks.push_back(std::move(kept_.front()));
    kept_.pop_front();
  }
  const auto unmap = [](std::vector<Block> evicted) {
    for (Block& block : evicted) {
      block.page_lock.reset();
      munmap(block.bytes.data(), block.bytes.size());
    }
  };
  if (std::ranges::none_of(blocks, [](const Block& b) { return b.page_lock != nullptr; })) {
    lock.unlock();
    return unmap(std::move(blocks));
  }
  // No ticket is 0.
  const MemoryBudget::Ticket ticket = lease != nullptr ? lease->ticket_ : 0;
  if (lease != nullptr) waiting_[ticket] = lease->on_granted_;
  evictions_.push_back(
      std::async(std::launch::async, [this, unmap, ticket, blocks = std::move(blocks)]() mutable {
        unmap(std::move(blocks));
        std::unique_lock again(mutex_);
        const auto waiter = waiting_.extract(ticket);
        again.unlock();
        if (waiter) waiter.mapped()();
      }));
}

void JobMemory::Trim() {
  const Time now = clock_();
  Evict([&](const Block& kept) { return now - kept.unused_since > kKeepTime; });
}

JobMemory::Stats JobMemory::stats() const {
  const std::lock_guard lock(mutex_);
  return {capacity_, budget_.reserved(), kept_bytes_, budget_.waiting()};
}

bool JobMemory::Lease::granted() const {
  const std::lock_guard lock(owner_.mutex_);
  return !owner_.waiting_.contains(ticket_);
}

absl::Status JobMemory::Lease::Map() {
  if (data() != nullptr) return absl::OkStatus();
  {
    const std::lock_guard lock(owner_.mutex_);
    // The newest block is the likeliest to be in the cache, and leaves spare ones to grow old.
    for (auto kept = owner_.kept_.rbegin(); kept != owner_.kept_.rend(); ++kept) {
      if (std::ssize(kept->bytes) != bytes_) continue;
      block_ = std::move(*kept);
      owner_.kept_.erase(std::next(kept).base());
      owner_.kept_bytes_ -= bytes_;
      owner_.used_bytes_ += bytes_;
      return absl::OkStatus();
    }
    void* pages = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) {
      return absl::UnavailableError(absl::StrCat("the system refused the server ", bytes_,
                                                 " bytes; its --memory-budget is too high"));
    }
    block_.bytes = {static_cast<std::byte*>(pages), static_cast<size_t>(bytes_)};
    owner_.used_bytes_ += bytes_;
  }
  madvise(data(), bytes_, MADV_HUGEPAGE);
  const auto is_over = [this](const Block&) {
    return owner_.used_bytes_ + owner_.kept_bytes_ > owner_.capacity_;
  };
  owner_.Evict(is_over, this);
  return absl::OkStatus();
}

void JobMemory::Lease::PageLock(const PageLocker& locker) {
  std::call_once(locking_, [&] {
    if (!block_.reused || bytes_ > kMostLockedBytes) return;
    if (std::exchange(block_.tried_to_lock, true)) return;
    block_.page_lock = locker(block_.bytes);
  });
}

JobMemory::Lease::~Lease() {
  std::vector<std::function<void()>> notices;
  {
    const std::lock_guard lock(owner_.mutex_);
    if (!block_.bytes.empty()) {
      block_.reused = true;
      block_.unused_since = owner_.clock_();
      owner_.kept_.push_back(std::move(block_));
      owner_.kept_bytes_ += bytes_;
      owner_.used_bytes_ -= bytes_;
    }
    owner_.waiting_.erase(ticket_);
    for (const MemoryBudget::Ticket ticket : owner_.budget_.Release(ticket_)) {
      notices.push_back(std::move(owner_.waiting_.extract(ticket).mapped()));
    }
  }
  for (const auto& notify : notices) notify();
}

}  // namespace stillvox
