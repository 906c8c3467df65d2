#include "client/node/denoising.h"

#include <algorithm>
#include <ranges>

#include "absl/log/log.h"
#include "client/library/errors.h"
#include "client/node/clock.h"

namespace stillvox::client::node {
namespace {

using Fate = Verdict::Fate;

constexpr absl::Duration kLongestPause = absl::Seconds(10);

// The child gets links, so that it does not see the instances that arrive meanwhile.
absl::Status Prepare(const Spool& spool, const Batch& batch, uint64_t number) {
  for (const Path& folder : {spool.Work(number), spool.Sources(number), spool.Results(number)}) {
    ABSL_RETURN_IF_ERROR(MakeFolder(folder));
  }
  for (const Key& key : batch.sources) {
    const Path source = spool.Group(batch.group) / key.FileName();
    // A file that somebody has deleted gets no verdict, and so holds up no other.
    if (link(source.c_str(), (spool.Sources(number) / key.FileName()).c_str()) != 0 &&
        errno != ENOENT) {
      return absl::ErrnoToStatus(errno, "cannot make a hard link in the spool");
    }
  }
  return absl::OkStatus();
}

void Count(Fate fate, Metrics& metrics) {
  if (fate == Fate::kDenoised) metrics.Count(Event::kSeriesDenoised);
  if (fate == Fate::kLeftOut) metrics.Count(Event::kSeriesLeftOut);
  if (fate == Fate::kHeld) metrics.Count(Event::kSeriesHeld);
  if (fate == Fate::kFailed) metrics.Count(Event::kSeriesFailed);
}

// If the child crashes, the series that it has finished still count.
absl::StatusOr<Fates> RunChild(Node& node, const Batch& batch, uint64_t number,
                               const std::stop_token& stop) {
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Child> child, Child::Start(node.command, "denoise"));
  child->Send(number);
  Fates fates;
  Fates part;
  while (const auto verdict = child->Receive<Verdict>(absl::InfiniteDuration(), stop)) {
    if (verdict->fate > Fate::kPostponed) break;
    if (std::ranges::binary_search(batch.sources, verdict->key)) part[verdict->key] = verdict->fate;
    if (verdict->remaining > 0) continue;
    fates.merge(part);
    part.clear();
    Count(verdict->fate, node.metrics);
  }
  if (fates.size() < batch.sources.size() && !stop.stop_requested()) {
    LOG(ERROR) << "denoising ended with " << batch.sources.size() - fates.size()
               << " instances unfinished in " << node.spool.Group(batch.group).string()
               << "; a large series may need more --series-memory";
    Count(Fate::kFailed, node.metrics);
  }
  return fates;
}

// Makes the new results a parcel, in one step that survives a power cut. False if there are none.
absl::StatusOr<bool> Commit(const Spool& spool, const Batch& batch, const Fates& fates,
                            uint64_t number) {
  const Path results = spool.Results(number);
  bool any = false;
  for (const auto& [key, bytes] : FilesIn(results)) {
    if (fates.contains(key) && fates.at(key) == Fate::kDenoised && !batch.withheld.contains(key)) {
      ABSL_RETURN_IF_ERROR(Sync(results / key.FileName()));
      any = true;
    } else {
      Remove(results / key.FileName());
    }
  }
  if (!any) return false;
  ABSL_RETURN_IF_ERROR(Sync(results));
  ABSL_RETURN_IF_ERROR(Rename(results, spool.Parcel(number)));
  ABSL_RETURN_IF_ERROR(Sync(spool.Outgoing()));
  return true;
}

// False if the server or the disk could not be used.
absl::StatusOr<bool> Denoise(Node& node, const Batch& batch, uint64_t number,
                             const std::stop_token& stop) {
  ABSL_RETURN_IF_ERROR(Prepare(node.spool, batch, number));
  ABSL_ASSIGN_OR_RETURN(const Fates fates, RunChild(node, batch, number, stop));
  if (stop.stop_requested()) return true;
  ABSL_ASSIGN_OR_RETURN(const bool has_results, Commit(node.spool, batch, fates, number));
  // The parcel must outlast its sources: by it a restart knows that they are finished.
  node.inbox.Finish(batch, fates, Now());
  if (has_results) node.outbox.Add(number, Now());
  return std::ranges::count(fates | std::views::values, Fate::kPostponed) == 0;
}

}  // namespace

void DenoiseBatches(Node& node, const std::stop_token& stop) {
  for (int failures = 0; !stop.stop_requested();) {
    // Results can be larger than their sources, and would take the spool ever further past its
    // limit.
    const bool is_full = node.spool.used() > node.spool.limit() && !node.outbox.empty();
    const std::optional<Batch> batch = is_full ? std::nullopt : node.inbox.Next(Now());
    if (!batch) {
      absl::SleepFor(kTick);
      continue;
    }
    const uint64_t number = node.spool.NewNumber();
    const absl::StatusOr<bool> worked = Denoise(node, *batch, number, stop);
    Remove(node.spool.Work(number));
    if (!worked.ok()) {
      LOG(ERROR) << "denoising is postponed: " << worked.status().message();
      Remove(node.spool.Parcel(number));
      node.inbox.Finish(*batch, {{batch->sources[0], Fate::kPostponed}}, Now());
    }
    failures = worked.value_or(false) ? 0 : failures + 1;
    if (failures > 0) {
      node.metrics.Count(Event::kDenoisingPostponed);
      Pause(Backoff(failures, kLongestPause), stop);
    }
  }
}

}  // namespace stillvox::client::node
