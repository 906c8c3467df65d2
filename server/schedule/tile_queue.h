#ifndef STILLVOX_SERVER_SCHEDULE_TILE_QUEUE_H_
#define STILLVOX_SERVER_SCHEDULE_TILE_QUEUE_H_

#include <array>
#include <cstdint>
#include <deque>
#include <vector>

#include "server/schedule/job_plan.h"

namespace stillvox {

struct BatchLimits {
  // Counted through a tile's parts, frames and channels. A tile that is larger than this runs
  // alone.
  int64_t voxels = 0;
  int64_t tiles = 0;
};

// Decides which tiles run next.
//
// A batch holds tiles of one priority, one model and one pass. The highest priority goes first, but
// after kMaxStreak batches in a row it leaves one to those below. Jobs of one priority run in order
// of arrival, and a job that has had kTurnVoxels goes to the back. Not thread-safe.
class TileQueue {
 public:
  static constexpr int kMaxStreak = 8;
  static constexpr int64_t kTurnVoxels = 32 << 20;

  // A job as the queue sees it. Its owner removes it before destroying it.
  struct Entry {
    const JobPlan* plan = nullptr;
    // Only compared.
    const void* model = nullptr;
    Pass pass = Pass::kMain;
    // The tiles from `next` to `ready` are queued.
    int64_t next = 0;
    int64_t ready = 0;
    int64_t turn_voxels = 0;
  };

  struct Pick {
    Entry* entry;
    int64_t tile;
  };

  // Queues the entry's tiles up to `ready`.
  void Offer(Entry& entry, int64_t ready);
  // Takes back those that have not been picked.
  void Remove(Entry& entry);

  // At least one tile, unless the queue is empty.
  std::vector<Pick> NextBatch(const BatchLimits& limits);

  int64_t tiles() const { return tiles_; }

 private:
  struct Lane {
    std::deque<Entry*> entries;
    // Batches in a row that this lane has taken while a lower one waited.
    int streak = 0;
  };

  Lane& LaneOf(const Entry& entry) { return lanes_[static_cast<int>(entry.plan->spec.priority)]; }
  Lane& ChooseLane();

  std::array<Lane, 3> lanes_;
  int64_t tiles_ = 0;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_SCHEDULE_TILE_QUEUE_H_
