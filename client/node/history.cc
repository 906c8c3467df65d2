#include "client/node/history.h"

#include <algorithm>

namespace stillvox::client::node {

void History::Record(const Key& key, bool has_result) {
  const auto [series, is_new_series] = series_.try_emplace(key.series);
  if (is_new_series) order_.push_back(key.series);
  const auto [instance, is_new] = series->second.try_emplace(key.instance);
  instance->second |= has_result;
  size_ += is_new ? 1 : 0;
  for (; size_ > capacity_; order_.pop_front()) {
    size_ -= series_.extract(order_.front()).mapped().size();
  }
}

History::Plan History::PlanFor(uint64_t series, const std::vector<uint64_t>& present) const {
  const auto found = series_.find(series);
  if (found == series_.end()) return {.denoise = present};
  const std::map<uint64_t, bool>& known = found->second;
  const auto has_result = [&](uint64_t instance) {
    return known.contains(instance) && known.at(instance);
  };
  const auto results = std::ranges::count_if(known, [](const auto& each) { return each.second; });
  const bool is_whole = std::ranges::count_if(present, has_result) == results;
  const bool has_new = std::ranges::any_of(present, [&](uint64_t i) { return !known.contains(i); });

  Plan plan = {.late = has_new && results > 0};
  for (const uint64_t instance : present) {
    (has_result(instance) && !is_whole ? plan.drop : plan.denoise).push_back(instance);
    // A series that comes again just as it was is a request for its result.
    if (has_result(instance) && is_whole && has_new) plan.withhold.push_back(instance);
  }
  return plan;
}

}  // namespace stillvox::client::node
