#include "client/node/outbox.h"

#include <algorithm>
#include <ranges>

#include "client/node/clock.h"

namespace stillvox::client::node {
namespace {

constexpr absl::Duration kLongestBackoff = absl::Minutes(5);

}  // namespace

Outbox::Outbox(Spool& spool, absl::Time now) : spool_(spool) {
  for (const uint64_t number : FoldersIn(spool.Outgoing())) Add(number, now);
}

void Outbox::Add(uint64_t number, absl::Time now) {
  Entry entry = {.added = now, .due = now};
  std::set<uint64_t> series;
  for (const auto& [key, bytes] : FilesIn(spool_.Parcel(number))) {
    entry.unsent.insert(key);
    entry.bytes += bytes;
    series.insert(key.series);
  }
  entry.series = std::ssize(series);
  spool_.Charge(entry.bytes);
  const std::scoped_lock lock(mutex_);
  parcels_[number] = std::move(entry);
}

std::optional<Parcel> Outbox::Next(absl::Time now) const {
  const std::scoped_lock lock(mutex_);
  const auto first =
      std::ranges::min_element(parcels_, {}, [](const auto& each) { return each.second.due; });
  if (first == parcels_.end() || first->second.due > now) return std::nullopt;
  return Parcel{first->first, first->second.unsent};
}

void Outbox::Finish(const Parcel& parcel, bool refused, absl::Time now) {
  if (parcel.unsent.empty()) {
    // In one step, so that a restart finds all of a parcel or none.
    if (!Rename(spool_.Parcel(parcel.number), spool_.Work(parcel.number)).ok()) {
      Remove(spool_.Parcel(parcel.number));
    }
    Remove(spool_.Work(parcel.number));
  }
  const std::scoped_lock lock(mutex_);
  Entry& entry = parcels_.at(parcel.number);
  entry.unsent = parcel.unsent;
  entry.due = refused ? now + Backoff(++entry.refusals, kLongestBackoff) : now;
  if (parcel.unsent.empty()) {
    spool_.Charge(-entry.bytes);
    parcels_.erase(parcel.number);
  }
}

std::set<Key> Outbox::Unsent() const {
  const std::scoped_lock lock(mutex_);
  std::set<Key> keys;
  for (const Entry& entry : parcels_ | std::views::values) {
    keys.insert(entry.unsent.begin(), entry.unsent.end());
  }
  return keys;
}

bool Outbox::empty() const {
  const std::scoped_lock lock(mutex_);
  return parcels_.empty();
}

Backlog Outbox::backlog(absl::Time now) const {
  const std::scoped_lock lock(mutex_);
  Backlog backlog;
  for (const Entry& entry : parcels_ | std::views::values) {
    backlog.waiting += entry.series;
    backlog.longest_wait = std::max(backlog.longest_wait, now - entry.added);
  }
  return backlog;
}

}  // namespace stillvox::client::node
