#ifndef STILLVOX_CLIENT_NODE_METRICS_H_
#define STILLVOX_CLIENT_NODE_METRICS_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace stillvox::client::node {

// What the counters count. No label holds anything that came from the network.
enum class Event {
  kAssociationAccepted,
  kAssociationNotAllowed,
  kAssociationBusy,
  kAssociationFailed,
  kInstanceStored,
  kInstanceOwnResult,
  kInstanceNotTaken,
  kInstanceNoRoom,
  kInstanceMalformed,
  kSeriesDenoised,
  kSeriesLeftOut,
  kSeriesHeld,
  kSeriesFailed,
  kSeriesLate,
  kSeriesGivenUp,
  kResultStored,
  kResultRefused,
  kDenoisingPostponed,
  kDeliveryPostponed,
};

// The series in one stage.
struct Backlog {
  int64_t waiting = 0;
  int64_t held = 0;
  absl::Duration longest_wait;  // Of those that are not held.
};

struct Gauges {
  int64_t open_associations = 0;
  int64_t spool_bytes = 0;
  int64_t spool_limit_bytes = 0;
  Backlog incoming;
  Backlog outgoing;
};

// Thread-safe.
class Metrics {
 public:
  Metrics();
  ~Metrics();

  void Count(Event event);

  // Serves /metrics, and returns the address that it took. `read` is called for each scrape, until
  // StopListening().
  absl::StatusOr<std::string> Listen(const std::string& address, std::function<Gauges()> read);
  void StopListening();

 private:
  class Collector;
  struct Server;

  std::shared_ptr<Collector> collector_;
  std::unique_ptr<Server> server_;
};

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_METRICS_H_
