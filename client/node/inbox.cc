#include "client/node/inbox.h"

#include <algorithm>
#include <ranges>

#include "absl/log/log.h"
#include "client/library/errors.h"
#include "client/node/clock.h"

namespace stillvox::client::node {
namespace {

using Fate = Verdict::Fate;

constexpr size_t kRememberedInstances = 500'000;
// A series that shows signs of more to come waits this many quiet times.
constexpr int kPatience = 3;
// The wait grows this long, since the volume may be what ends a server.
constexpr absl::Duration kLongestBackoff = absl::Hours(1);

int64_t ResultBytes(const Instance& instance, int64_t bytes) {
  constexpr int64_t kAddedAttributes = 8 << 10;
  return bytes + (int64_t{instance.decoded_kib} << 10) + kAddedAttributes;
}

}  // namespace

Inbox::Inbox(const Settings& settings, Spool& spool, Metrics& metrics,
             const std::set<Key>& denoised, absl::Time now)
    : settings_(settings), spool_(spool), metrics_(metrics), history_(kRememberedInstances) {
  for (const Key& key : denoised) history_.Record(key, /*has_result=*/true);
  for (const uint64_t group : FoldersIn(spool.Incoming())) {
    groups_.try_emplace(group);
    for (const auto& [key, bytes] : FilesIn(spool.Group(group))) {
      Enter({key, group}, bytes, now);
      if (denoised.contains(key)) Erase(group, key);
    }
    EraseIfUnused(group);
  }
}

absl::Status Inbox::Add(const Path& file, const Instance& instance, std::optional<uint64_t>& open,
                        absl::Time now) {
  ABSL_RETURN_IF_ERROR(Sync(file));
  const int64_t bytes = ChargeOf(file);
  const Path folder = spool_.Group(instance.group);
  {
    const std::scoped_lock lock(mutex_);
    // A disk that sources have filled could never be emptied.
    if (!DiskHasRoom(spool_.root, result_bytes_ + ResultBytes(instance, bytes))) {
      return absl::ResourceExhaustedError("the spool's disk would have no room for the results");
    }
    ABSL_RETURN_IF_ERROR(MakeFolder(folder));
    ABSL_RETURN_IF_ERROR(Rename(file, folder / instance.key.FileName()));
    Enter(instance, bytes, now);
    ++groups_[instance.group].associations;
  }
  if (open) Close(*open, /*cut_short=*/false);
  open = instance.group;
  ABSL_RETURN_IF_ERROR(Sync(folder));
  return Sync(spool_.Incoming());
}

void Inbox::Close(uint64_t group, bool cut_short) {
  const std::scoped_lock lock(mutex_);
  --groups_.at(group).associations;
  groups_.at(group).cut_short |= cut_short;
  EraseIfUnused(group);
}

void Inbox::Enter(const Instance& instance, int64_t bytes, absl::Time now) {
  Group& group = groups_[instance.group];
  if (group.series.empty()) group.first_arrival = now;
  ++group.arrivals;
  group.last_arrival = now;
  group.cut_short = false;
  group.failures = 0;
  group.retry_at = absl::InfinitePast();
  group.give_up_at = absl::InfiniteFuture();
  Series& series = group.series[instance.key.series];
  series.announced_size = std::max<size_t>(series.announced_size, instance.series_size);
  const File added = {bytes, ResultBytes(instance, bytes)};
  const File replaced = std::exchange(series.files[instance.key.instance], added);
  spool_.Charge(added.bytes - replaced.bytes);
  result_bytes_ += added.result_bytes - replaced.result_bytes;
}

void Inbox::Erase(uint64_t group, const Key& key) {
  Remove(spool_.Group(group) / key.FileName());
  std::map<uint64_t, Series>& all = groups_.at(group).series;
  const File file = all.at(key.series).files.extract(key.instance).mapped();
  if (all.at(key.series).files.empty()) all.erase(key.series);
  spool_.Charge(-file.bytes);
  result_bytes_ -= file.result_bytes;
}

void Inbox::EraseIfUnused(uint64_t group) {
  if (!groups_.at(group).series.empty() || groups_.at(group).associations > 0) return;
  groups_.erase(group);
  Remove(spool_.Group(group));
}

bool Inbox::Group::LacksInstances() const {
  return std::ranges::any_of(series | std::views::values, [](const Series& each) {
    return each.files.size() < each.announced_size;
  });
}

absl::Time Inbox::DueTime(const Group& group) const {
  if (group.associations > 0) return absl::InfiniteFuture();
  const int times = group.cut_short || group.LacksInstances() ? kPatience : 1;
  return std::max(group.last_arrival + times * settings_.quiet_time, group.retry_at);
}

std::optional<Batch> Inbox::Next(absl::Time now) {
  const std::scoped_lock lock(mutex_);
  const auto first = std::ranges::min_element(
      groups_, {}, [&](const auto& entry) { return DueTime(entry.second); });
  if (first == groups_.end() || DueTime(first->second) > now) return std::nullopt;
  Batch batch = PlanBatch(first->first);
  EraseIfUnused(batch.group);
  if (batch.sources.empty()) return std::nullopt;
  return batch;
}

Batch Inbox::PlanBatch(uint64_t group) {
  Batch batch = {group, groups_.at(group).arrivals};
  const bool is_retry = groups_.at(group).retry_at != absl::InfinitePast();
  std::vector<Key> repeats;
  for (const auto& [id, series] : groups_.at(group).series) {
    const auto present = series.files | std::views::keys;
    const History::Plan plan = history_.PlanFor(id, {present.begin(), present.end()});
    for (const uint64_t instance : plan.drop) repeats.push_back({id, instance});
    for (const uint64_t instance : plan.denoise) batch.sources.push_back({id, instance});
    for (const uint64_t instance : plan.withhold) batch.withheld.insert({id, instance});
    if (!plan.drop.empty()) {
      LOG(INFO) << "series " << Hex(id) << ": dropped " << plan.drop.size()
                << " resent instances that have their results";
    }
    if (is_retry) continue;
    if (plan.late) {
      LOG(WARNING)
          << "series " << Hex(id)
          << ": instances came after it was denoised; if that is usual, raise --quiet-time";
      metrics_.Count(Event::kSeriesLate);
    } else if (plan.drop.empty() && series.files.size() < series.announced_size) {
      LOG(WARNING) << "series " << Hex(id) << ": only " << series.files.size() << " of "
                   << series.announced_size << " instances have come";
    }
  }
  for (const Key& key : repeats) Erase(group, key);
  return batch;
}

void Inbox::Finish(const Batch& batch, const Fates& fates, absl::Time now) {
  const auto fate_of = [&](const Key& key) {
    return fates.contains(key) ? fates.at(key) : Fate::kFailed;
  };
  std::set<Fate> seen;
  for (const Key& key : batch.sources) seen.insert(fate_of(key));
  const bool unfinished = *seen.rbegin() > Fate::kLeftOut;

  const std::scoped_lock lock(mutex_);
  Group& group = groups_.at(batch.group);
  const bool has_grown = group.arrivals != batch.arrivals;
  for (const Key& key : batch.sources) {
    const Fate fate = fate_of(key);
    // What is left out may yet be needed, as a phase is by a magnitude that is not whole.
    if (fate == Fate::kDenoised || (fate == Fate::kLeftOut && !unfinished && !has_grown)) {
      history_.Record(key, fate == Fate::kDenoised);
      Erase(batch.group, key);
    }
  }
  if (unfinished && !has_grown) {
    if (seen.contains(Fate::kPostponed)) {
      group.retry_at = now;
    } else if (now >= group.give_up_at) {
      GiveUp(batch.group);
    } else {
      group.give_up_at = std::min(group.give_up_at, now + settings_.hold_time);
      const absl::Duration wait = seen.contains(Fate::kFailed)
                                      ? Backoff(++group.failures, kLongestBackoff)
                                      : absl::InfiniteDuration();
      group.retry_at = std::min(now + wait, group.give_up_at);
    }
  }
  // Sources must not come back after a power cut, once their results have left.
  Sync(spool_.Group(batch.group)).IgnoreError();
  EraseIfUnused(batch.group);
}

void Inbox::GiveUp(uint64_t group) {
  std::vector<Key> keys;
  for (const auto& [id, series] : groups_.at(group).series) {
    LOG(ERROR) << "series " << Hex(id) << ": given up after " << settings_.hold_time << "; its "
               << series.files.size() << " instances are deleted without a result";
    metrics_.Count(Event::kSeriesGivenUp);
    for (const uint64_t instance : series.files | std::views::keys) keys.push_back({id, instance});
  }
  for (const Key& key : keys) Erase(group, key);
}

Backlog Inbox::backlog(absl::Time now) const {
  const std::scoped_lock lock(mutex_);
  Backlog backlog;
  for (const Group& group : groups_ | std::views::values) {
    if (group.give_up_at != absl::InfiniteFuture()) {
      backlog.held += std::ssize(group.series);
    } else if (!group.series.empty()) {
      backlog.waiting += std::ssize(group.series);
      backlog.longest_wait = std::max(backlog.longest_wait, now - group.first_arrival);
    }
  }
  return backlog;
}

}  // namespace stillvox::client::node
