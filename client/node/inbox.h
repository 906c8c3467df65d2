#ifndef STILLVOX_CLIENT_NODE_INBOX_H_
#define STILLVOX_CLIENT_NODE_INBOX_H_

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "absl/time/time.h"
#include "client/node/history.h"
#include "client/node/messages.h"
#include "client/node/metrics.h"
#include "client/node/settings.h"
#include "client/node/spool.h"

namespace stillvox::client::node {

// The instances of one group at the time when it became due.
struct Batch {
  uint64_t group = 0;
  uint64_t arrivals = 0;
  std::vector<Key> sources;
  // Sources whose results are not to be delivered again.
  std::set<Key> withheld;
};

using Fates = std::map<Key, Verdict::Fate>;

// The instances that have been acknowledged and have no result yet. Thread-safe, but only one
// thread may take batches.
class Inbox {
 public:
  // Finds what an earlier run left. `denoised` are the results that it had made by then.
  Inbox(const Settings& settings, Spool& spool, Metrics& metrics, const std::set<Key>& denoised,
        absl::Time now);

  // Moves a file in, and returns once it would survive a power cut. It replaces an earlier copy.
  // `open` is the group that the file's association last added to, which cannot become due.
  absl::Status Add(const Path& file, const Instance& instance, std::optional<uint64_t>& open,
                   absl::Time now);
  // The association has ended. If it was `cut_short`, its sender will probably come back.
  void Close(uint64_t group, bool cut_short);

  // The group that has been due for longest.
  std::optional<Batch> Next(absl::Time now);
  // Removes the sources that are finished, whose results must be in the outbox by now, and decides
  // when to try the others again. A source with no fate has failed.
  void Finish(const Batch& batch, const Fates& fates, absl::Time now);

  Backlog backlog(absl::Time now) const;

 private:
  struct File {
    int64_t bytes = 0;
    int64_t result_bytes = 0;
  };
  struct Series {
    std::map<uint64_t, File> files;
    size_t announced_size = 0;
  };
  struct Group {
    bool LacksInstances() const;

    std::map<uint64_t, Series> series;
    uint64_t arrivals = 0;
    int associations = 0;
    absl::Time first_arrival;
    absl::Time last_arrival;
    // Each arrival resets the rest.
    bool cut_short = false;
    int failures = 0;
    absl::Time retry_at = absl::InfinitePast();
    absl::Time give_up_at = absl::InfiniteFuture();
  };

  // These need the lock.
  void Enter(const Instance& instance, int64_t bytes, absl::Time now);
  void Erase(uint64_t group, const Key& key);
  void EraseIfUnused(uint64_t group);
  absl::Time DueTime(const Group& group) const;
  Batch PlanBatch(uint64_t group);
  void GiveUp(uint64_t group);

  const Settings& settings_;
  Spool& spool_;
  Metrics& metrics_;
  mutable std::mutex mutex_;
  std::map<uint64_t, Group> groups_;
  History history_;
  // The disk space that the results of all these instances will take.
  int64_t result_bytes_ = 0;
};

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_INBOX_H_
