#ifndef STILLVOX_CLIENT_NODE_OUTBOX_H_
#define STILLVOX_CLIENT_NODE_OUTBOX_H_

#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "absl/time/time.h"
#include "client/node/metrics.h"
#include "client/node/spool.h"

namespace stillvox::client::node {

// The results of one batch. Its files stay until the destination has stored them all.
struct Parcel {
  uint64_t number = 0;
  std::set<Key> unsent;
};

// The results that wait for the destination. Thread-safe, but only one thread may take parcels.
class Outbox {
 public:
  // Finds what an earlier run left.
  Outbox(Spool& spool, absl::Time now);

  // Lets the files in Spool::Parcel(number) be sent.
  void Add(uint64_t number, absl::Time now);
  // The parcel that has been due for longest.
  std::optional<Parcel> Next(absl::Time now) const;
  // Takes a parcel back, and removes it if all is sent. One that was `refused` waits ever longer.
  void Finish(const Parcel& parcel, bool refused, absl::Time now);

  std::set<Key> Unsent() const;
  bool empty() const;
  Backlog backlog(absl::Time now) const;

 private:
  struct Entry {
    std::set<Key> unsent;
    int64_t series = 0;
    int64_t bytes = 0;
    int refusals = 0;
    absl::Time added;
    absl::Time due;
  };

  Spool& spool_;
  mutable std::mutex mutex_;
  std::map<uint64_t, Entry> parcels_;
};

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_OUTBOX_H_
