#include "client/node/node.h"

#include <sys/stat.h>

#include <iostream>
#include <thread>

#include "absl/log/log.h"
#include "client/library/errors.h"
#include "client/node/clock.h"
#include "client/node/delivery.h"
#include "client/node/denoising.h"
#include "client/node/reception.h"

namespace stillvox::client::node {

absl::Status RunNode(const Settings& settings, const CommandLine& command,
                     const std::stop_token& stop) {
  umask(0077);
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Spool> spool,
                        Spool::Open(settings.spool, settings.max_spool_mib << 20));
  Metrics metrics;
  Outbox outbox(*spool, Now());
  Inbox inbox(settings, *spool, metrics, outbox.Unsent(), Now());
  Node node = {settings, command, *spool, inbox, outbox, metrics};
  if (spool->used() > 0) {
    LOG(INFO) << "the spool holds " << inbox.backlog(Now()).waiting << " series to denoise and "
              << outbox.backlog(Now()).waiting << " to deliver";
  }

  ABSL_ASSIGN_OR_RETURN(mrd::Listener listener, mrd::Listener::Create(settings.listen));
  std::string metrics_state = "off";
  if (settings.metrics_listen != "off") {
    const auto read = [&] {
      return Gauges{node.open_associations, spool->used(), spool->limit(), inbox.backlog(Now()),
                    outbox.backlog(Now())};
    };
    ABSL_ASSIGN_OR_RETURN(const std::string address, metrics.Listen(settings.metrics_listen, read));
    metrics_state = "on " + address;
  }
  std::cout << "listening on " << listener.address() << " metrics " << metrics_state << '\n'
            << std::flush;

  const std::jthread denoising([&] { DenoiseBatches(node, stop); });
  const std::jthread delivery([&] { DeliverParcels(node, stop); });
  ServeCallers(node, std::move(listener), stop);
  metrics.StopListening();
  return absl::OkStatus();
}

}  // namespace stillvox::client::node
