#include "client/node/delivery.h"

#include "absl/log/log.h"
#include "client/node/clock.h"

namespace stillvox::client::node {
namespace {

constexpr absl::Duration kLongestPause = absl::Seconds(10);
// For one instance, however large. The child notices a silent destination much sooner.
constexpr absl::Duration kPatience = absl::Hours(1);

// Takes what the destination stores out of `parcel`. False if it did not answer for every file.
bool Deliver(Node& node, Parcel& parcel, const std::stop_token& stop) {
  const auto child = Child::Start(node.command, "send");
  if (!child.ok()) {
    LOG(ERROR) << child.status().message();
    return false;
  }
  (*child)->Send(parcel.number);
  std::map<uint64_t, int> stored;
  for (auto key = parcel.unsent.begin(); key != parcel.unsent.end();) {
    (*child)->Send(*key);
    const std::optional<Receipt> receipt = (*child)->Receive<Receipt>(kPatience, stop);
    if (!receipt) return false;
    const bool is_stored = receipt == Receipt::kStored;
    node.metrics.Count(is_stored ? Event::kResultStored : Event::kResultRefused);
    if (is_stored) ++stored[key->series];
    key = is_stored ? parcel.unsent.erase(key) : std::next(key);
  }
  // Any message but a Key has the child release the association, and it then ends.
  (*child)->Send('\0');
  (*child)->Receive<Receipt>(node.settings.idle_timeout, stop);
  for (const auto& [series, count] : stored) {
    LOG(INFO) << "series " << Hex(series) << ": delivered " << count << " instances";
  }
  return true;
}

}  // namespace

void DeliverParcels(Node& node, const std::stop_token& stop) {
  for (int failures = 0; !stop.stop_requested();) {
    std::optional<Parcel> parcel = node.outbox.Next(Now());
    if (!parcel) {
      absl::SleepFor(kTick);
      continue;
    }
    const bool answered = Deliver(node, *parcel, stop);
    node.outbox.Finish(*parcel, /*refused=*/answered, Now());
    failures = answered ? 0 : failures + 1;
    if (failures > 0) {
      node.metrics.Count(Event::kDeliveryPostponed);
      Pause(Backoff(failures, kLongestPause), stop);
    }
  }
}

}  // namespace stillvox::client::node
