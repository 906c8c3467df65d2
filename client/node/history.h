#ifndef STILLVOX_CLIENT_NODE_HISTORY_H_
#define STILLVOX_CLIENT_NODE_HISTORY_H_

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "client/node/key.h"

namespace stillvox::client::node {

// The instances that this run has finished with, by which it tells late ones from resent ones.
// It forgets the oldest series first. A result's UIDs do not depend on it.
class History {
 public:
  struct Plan {
    // Sent again without the rest of their series: their results exist, and were made with more.
    std::vector<uint64_t> drop;
    std::vector<uint64_t> denoise;
    // Those of `denoise` that only serve their late neighbours, and whose results exist.
    std::vector<uint64_t> withhold;
    // Whether some instances come after their series was denoised.
    bool late = false;
  };

  explicit History(size_t capacity) : capacity_(capacity) {}

  void Record(const Key& key, bool has_result);
  // What to do with the instances of a series that are in the spool now.
  Plan PlanFor(uint64_t series, const std::vector<uint64_t>& present) const;

 private:
  const size_t capacity_;
  size_t size_ = 0;
  // For each series, whether each of its instances has a result.
  std::map<uint64_t, std::map<uint64_t, bool>> series_;
  std::deque<uint64_t> order_;
};

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_HISTORY_H_
