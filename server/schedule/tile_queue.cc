#include "server/schedule/tile_queue.h"

#include <algorithm>

namespace stillvox {

void TileQueue::Offer(Entry& entry, int64_t ready) {
  if (ready <= entry.ready) return;
  if (entry.next == entry.ready) LaneOf(entry).entries.push_back(&entry);
  tiles_ += ready - entry.ready;
  entry.ready = ready;
}

void TileQueue::Remove(Entry& entry) {
  if (entry.next == entry.ready) return;
  std::erase(LaneOf(entry).entries, &entry);
  tiles_ -= entry.ready - entry.next;
  entry.ready = entry.next;
}

TileQueue::Lane& TileQueue::ChooseLane() {
  for (auto lane = lanes_.rbegin();; ++lane) {
    const bool lower_waits =
        std::any_of(lane + 1, lanes_.rend(), [](const Lane& l) { return !l.entries.empty(); });
    if (!lower_waits) {
      lane->streak = 0;
      return *lane;
    }
    if (!lane->entries.empty() && lane->streak < kMaxStreak) {
      ++lane->streak;
      return *lane;
    }
    lane->streak = 0;
  }
}

std::vector<TileQueue::Pick> TileQueue::NextBatch(const BatchLimits& limits) {
  std::vector<Pick> batch;
  if (tiles_ == 0) return batch;
  std::deque<Entry*>& entries = ChooseLane().entries;
  const void* model = entries.front()->model;
  const Pass pass = entries.front()->pass;
  int64_t voxels = 0;
  for (size_t i = 0; i < entries.size() && std::ssize(batch) < limits.tiles;) {
    Entry& entry = *entries[i];
    const int64_t size = entry.plan->SizeOf(entry.plan->tile(entry.next));
    if (entry.model != model || entry.pass != pass ||
        (!batch.empty() && voxels + size > limits.voxels)) {
      ++i;
      continue;
    }
    batch.push_back({&entry, entry.next++});
    --tiles_;
    voxels += size;
    entry.turn_voxels += size;
    if (entry.next == entry.ready || entry.turn_voxels >= kTurnVoxels) {
      entry.turn_voxels = 0;
      entries.erase(entries.begin() + i);
      if (entry.next < entry.ready) entries.push_back(&entry);
    }
  }
  return batch;
}

}  // namespace stillvox
