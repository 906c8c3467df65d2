#ifndef STILLVOX_SERVER_ENGINE_JOB_MEMORY_H_
#define STILLVOX_SERVER_ENGINE_JOB_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/schedule/memory_budget.h"
#include "server/schedule/time.h"

namespace stillvox {

// The memory of all jobs. A block that a job gives back is kept for the next job of its size,
// because faulting in fresh pages costs more than denoising them. Blocks in use and blocks kept
// together stay within the capacity. Thread-safe; it outlives its leases.
class JobMemory {
 private:
  struct Block {
    std::span<std::byte> bytes;
    bool reused = false;
    bool tried_to_lock = false;
    std::shared_ptr<void> page_lock;
    Time unused_since;
  };

 public:
  // As Queue::PageLock.
  using PageLocker = std::function<std::shared_ptr<void>(std::span<std::byte>)>;

  // One job's claim, which is granted or still waits.
  class Lease {
   public:
    Lease(JobMemory& owner, MemoryBudget::Ticket ticket, int64_t bytes,
          std::function<void()> on_granted)
        : owner_(owner), ticket_(ticket), bytes_(bytes), on_granted_(std::move(on_granted)) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    bool granted() const;
    // When granted; a second call does nothing. The block is page-aligned and holds whatever it
    // held before. If page-locked blocks must make room for it, the lease waits once more.
    absl::Status Map();
    std::byte* data() const { return block_.bytes.data(); }
    // Before each use by a device, from any thread. Locking costs more than it saves one job, so a
    // block is locked when a second job has it, and then stays locked for as long as it is kept.
    void PageLock(const PageLocker& locker);

   private:
    friend class JobMemory;

    JobMemory& owner_;
    const MemoryBudget::Ticket ticket_;
    const int64_t bytes_;
    const std::function<void()> on_granted_;
    Block block_;
    std::once_flag locking_;
  };

  struct Stats {
    int64_t capacity = 0;
    int64_t reserved = 0;
    int64_t kept = 0;
    int64_t waiting_jobs = 0;
  };

  static constexpr Seconds kKeepTime{60};

  JobMemory(int64_t capacity, Clock clock);
  ~JobMemory();

  // Null if the server is too full. `bytes` is at most the capacity. If the lease has to wait,
  // `on_granted` is called later, from any thread; it must not block.
  std::unique_ptr<Lease> Request(int64_t bytes, bool urgent, std::function<void()> on_granted);

  // Returns the blocks that have been unused for kKeepTime to the system.
  void Trim();

  int64_t capacity() const { return capacity_; }
  Stats stats() const;

 private:
  // Unmaps the oldest kept blocks for as long as `should`, which runs under the lock, says so.
  // Unlocking pages waits for a device, which may hang. So that is left to a thread of its own, for
  // which `lease`, unless it is null, has to wait.
  void Evict(const std::function<bool(const Block&)>& should, const Lease* lease = nullptr);

  const int64_t capacity_;
  const Clock clock_;
  mutable std::mutex mutex_;
  MemoryBudget budget_;
  MemoryBudget::Ticket last_ticket_ = 0;
  std::map<MemoryBudget::Ticket, std::function<void()>> waiting_;
  std::deque<Block> kept_;
  int64_t kept_bytes_ = 0;
  int64_t used_bytes_ = 0;
  // Last, so that they end before anything that they use.
  std::vector<std::future<void>> evictions_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_JOB_MEMORY_H_
