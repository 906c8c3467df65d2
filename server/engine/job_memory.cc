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
  if (answer == MemoryBudget::Answer::kWaiting) waiting_[ticket] = std::move(on_granted);
  return std::make_unique<Lease>(*this, ticket, bytes);
}

void JobMemory::Evict(const std::function<bool(const Block&)>& should) {
  std::unique_lock lock(mutex_);
  while (!kept_.empty() && should(kept_.front())) {
    Block block = std::move(kept_.front());
    kept_.pop_front();
    kept_bytes_ -= std::ssize(block.bytes);
    lock.unlock();
    block.page_lock.reset();
    munmap(block.bytes.data(), block.bytes.size());
    lock.lock();
  }
}

bool JobMemory::NeedsTrim() const {
  const std::lock_guard lock(mutex_);
  return !kept_.empty() && clock_() - kept_.front().unused_since > kKeepTime;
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
  owner_.Evict(
      [this](const Block&) { return owner_.used_bytes_ + owner_.kept_bytes_ > owner_.capacity_; });
  return absl::OkStatus();
}

void JobMemory::Lease::PageLock(const PageLocker& locker) {
  std::call_once(locking_, [&] {
    if (block_.jobs == 0 || block_.page_lock || bytes_ > kMostLockedBytes) return;
    block_.page_lock = locker(block_.bytes);
  });
}

JobMemory::Lease::~Lease() {
  std::vector<std::function<void()>> notices;
  {
    const std::lock_guard lock(owner_.mutex_);
    if (!block_.bytes.empty()) {
      ++block_.jobs;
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
