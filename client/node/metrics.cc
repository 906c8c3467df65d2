#include "client/node/metrics.h"

#include <array>
#include <atomic>
#include <exception>
#include <vector>

#include "client/library/errors.h"
#include "prometheus/collectable.h"
#include "prometheus/exposer.h"
#include "prometheus/metric_family.h"

namespace stillvox::client::node {
namespace {

using prometheus::MetricFamily;
using prometheus::MetricType;

constexpr size_t kEvents = static_cast<size_t>(Event::kDeliveryPostponed) + 1;

struct Sample {
  const char* label_value;
  double value;
};

MetricFamily Family(const char* name, MetricType type, const char* help, const char* label,
                    const std::vector<Sample>& samples) {
  MetricFamily family = {absl::StrCat("stillvox_dicom_", name), help, type};
  for (const Sample& sample : samples) {
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.gauge.value = metric.counter.value = sample.value;
    if (label != nullptr) metric.label.push_back({label, sample.label_value});
  }
  return family;
}

MetricFamily Gauge(const char* name, const char* help, int64_t value) {
  return Family(name, MetricType::Gauge, help, nullptr, {{nullptr, static_cast<double>(value)}});
}

}  // namespace

class Metrics::Collector final : public prometheus::Collectable {
 public:
  std::vector<MetricFamily> Collect() const override {
    using enum Event;
    const auto of = [&](Event event) -> double { return counts[static_cast<size_t>(event)]; };
    const Gauges now = read();
    return {
        Family("associations_total", MetricType::Counter, "Connections from callers.", "outcome",
               {{"accepted", of(kAssociationAccepted)},
                {"not_allowed", of(kAssociationNotAllowed)},
                {"busy", of(kAssociationBusy)},
                {"failed", of(kAssociationFailed)}}),
        Family("instances_total", MetricType::Counter, "C-STORE requests from callers.", "outcome",
               {{"stored", of(kInstanceStored)},
                {"own_result", of(kInstanceOwnResult)},
                {"not_taken", of(kInstanceNotTaken)},
                {"no_room", of(kInstanceNoRoom)},
                {"malformed", of(kInstanceMalformed)}}),
        Family("series_total", MetricType::Counter, "Attempts at a series or a part of one.",
               "outcome",
               {{"denoised", of(kSeriesDenoised)},
                {"left_out", of(kSeriesLeftOut)},
                {"held", of(kSeriesHeld)},
                {"failed", of(kSeriesFailed)},
                {"given_up", of(kSeriesGivenUp)}}),
        Family("late_series_total", MetricType::Counter,
               "Times that instances came after their series was denoised.", nullptr,
               {{nullptr, of(kSeriesLate)}}),
        Family("results_total", MetricType::Counter, "Instances offered to the destination.",
               "outcome", {{"stored", of(kResultStored)}, {"refused", of(kResultRefused)}}),
        Family("postponements_total", MetricType::Counter,
               "Times that the server, the disk or the destination could not be used.", "stage",
               {{"denoise", of(kDenoisingPostponed)}, {"deliver", of(kDeliveryPostponed)}}),
        Gauge("open_associations", "Connections that are being served.", now.open_associations),
        Gauge("spool_bytes", "What the spool's files count towards its limit.", now.spool_bytes),
        Gauge("spool_limit_bytes", "The spool's limit.", now.spool_limit_bytes),
        Gauge("held_series", "Series that are incomplete or have failed.", now.incoming.held),
        Family("waiting_series", MetricType::Gauge, "Other series in the spool.", "stage",
               {{"denoise", static_cast<double>(now.incoming.waiting)},
                {"deliver", static_cast<double>(now.outgoing.waiting)}}),
        Family("longest_wait_seconds", MetricType::Gauge, "The age of the oldest of those.",
               "stage",
               {{"denoise", absl::ToDoubleSeconds(now.incoming.longest_wait)},
                {"deliver", absl::ToDoubleSeconds(now.outgoing.longest_wait)}}),
    };
  }

  std::array<std::atomic<int64_t>, kEvents> counts = {};
  std::function<Gauges()> read;
};

struct Metrics::Server : prometheus::Exposer {
  using Exposer::Exposer;
};

Metrics::Metrics() : collector_(std::make_shared<Collector>()) {}

Metrics::~Metrics() = default;

void Metrics::Count(Event event) { ++collector_->counts[static_cast<size_t>(event)]; }

absl::StatusOr<std::string> Metrics::Listen(const std::string& address,
                                            std::function<Gauges()> read) {
  // A bare port would mean every interface.
  const size_t colon = address.rfind(':');
  if (colon == std::string::npos || colon == 0) {
    return Invalid("write --metrics-listen '", address, "' as HOST:PORT, or as off");
  }
  try {
    server_ = std::make_unique<Server>(address);
  } catch (const std::exception&) {
    return Invalid("cannot serve metrics on ", address, "; is the port taken?");
  }
  collector_->read = std::move(read);
  server_->RegisterCollectable(collector_);
  return absl::StrCat(address.substr(0, colon), ":", server_->GetListeningPorts().front());
}

void Metrics::StopListening() { server_.reset(); }

}  // namespace stillvox::client::node
