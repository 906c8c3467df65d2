#include "client/node/reception.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <deque>
#include <future>
#include <list>

#include "absl/log/log.h"
#include "client/node/clock.h"

namespace stillvox::client::node {
namespace {

using Kind = Report::Kind;

// The most connections that wait for a place, or for their rejection.
constexpr size_t kMaxWaiting = 64;
// A child takes a moment to end after its association. The caller's request has also arrived by
// then, so that a rejection can follow it.
constexpr absl::Duration kWaitForPlace = absl::Milliseconds(500);
// A child has this long beyond the idle timeout, which it applies itself to each read. So a caller
// cannot hold its place by trickling bytes.
constexpr absl::Duration kChildMargin = absl::Seconds(5);

// A-ASSOCIATE-RJ (PS3.8 9.3.4), which can be sent without parsing the request.
using Rejection = std::array<uint8_t, 10>;
constexpr Rejection kTransientLocalLimit = {3, 0, 0, 0, 0, 4, 0, 2, 3, 2};
constexpr Rejection kPermanentNoReason = {3, 0, 0, 0, 0, 4, 0, 1, 1, 1};

struct Caller {
  Descriptor socket;
  Address address;
  absl::Time deadline;
};

void Reject(Node& node, const Caller& caller, bool is_allowed) {
  LOG(WARNING) << "refused " << ToString(caller.address) << ": "
               << (is_allowed ? "--max-connections are open" : "--allow does not list its address");
  node.metrics.Count(is_allowed ? Event::kAssociationBusy : Event::kAssociationNotAllowed);
  if (!node.settings.listen_tls.cert.empty()) return;
  // Closing with the request unread would reset the connection, and lose the answer.
  recv(caller.socket.get(), nullptr, 1 << 20, MSG_DONTWAIT | MSG_TRUNC);
  const Rejection& answer = is_allowed ? kTransientLocalLimit : kPermanentNoReason;
  send(caller.socket.get(), answer.data(), answer.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

// The node's side of one association.
class Association {
 public:
  explicit Association(Node& node) : node_(node), file_(node.spool.NewNumber()) {}

  ~Association() {
    EndInstance();
    if (open_) node_.inbox.Close(*open_, !released_ || refused_);
    node_.metrics.Count(outcome_);
  }

  Grant Answer(const Report& report) { return {Handle(report), file_}; }

 private:
  bool Handle(const Report& report) {
    switch (report.kind) {
      case Kind::kAssociated:
        outcome_ = Event::kAssociationAccepted;
        return true;
      case Kind::kNotAllowed:
        outcome_ = Event::kAssociationNotAllowed;
        return true;
      case Kind::kEcho:
        return true;
      case Kind::kReserve:
        return Reserve();
      case Kind::kCommit:
        return End(Commit(report.instance) ? Event::kInstanceStored : Event::kInstanceNoRoom);
      case Kind::kOwnResult:
        return End(Event::kInstanceOwnResult);
      case Kind::kNotTaken:
        return End(Event::kInstanceNotTaken);
      case Kind::kNoRoom:
        return End(Event::kInstanceNoRoom);
      case Kind::kMalformed:
        return End(Event::kInstanceMalformed);
      case Kind::kReleased:
        released_ = true;
        return true;
    }
    return false;
  }

  bool Reserve() {
    if (!node_.spool.Reserve(kReserveBytes)) {
      LOG_EVERY_N_SEC(WARNING, 10) << "refusing instances: the spool has reached --max-spool";
      return false;
    }
    reserved_ += kReserveBytes;
    return true;
  }

  bool Commit(const Instance& instance) {
    const absl::Status status = node_.inbox.Add(node_.spool.Work(file_), instance, open_, Now());
    if (!status.ok()) LOG_EVERY_N_SEC(WARNING, 10) << "refusing instances: " << status.message();
    return status.ok();
  }

  // Whether the instance may be acknowledged.
  bool End(Event event) {
    EndInstance();
    node_.metrics.Count(event);
    const bool is_refusal = event == Event::kInstanceNoRoom || event == Event::kInstanceMalformed;
    refused_ |= is_refusal;
    return !is_refusal;
  }

  void EndInstance() {
    Remove(node_.spool.Work(file_));
    node_.spool.Charge(-std::exchange(reserved_, 0));
  }

  Node& node_;
  const uint64_t file_;
  int64_t reserved_ = 0;
  std::optional<uint64_t> open_;
  Event outcome_ = Event::kAssociationFailed;
  bool released_ = false;
  bool refused_ = false;
};

void Serve(Node& node, Descriptor socket, const std::stop_token& abandon) {
  // Otherwise each response waits for the caller's delayed acknowledgement.
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  // It outlives the child, which may be writing its file.
  Association association(node);
  const auto child = Child::Start(node.command, "receive", socket);
  socket = Descriptor();
  if (!child.ok()) {
    LOG(ERROR) << child.status().message();
    return;
  }
  const absl::Duration patience = node.settings.idle_timeout + kChildMargin;
  while (const auto report = (*child)->Receive<Report>(patience, abandon)) {
    (*child)->Send(association.Answer(*report));
  }
}

}  // namespace

void ServeCallers(Node& node, mrd::Listener listener, const std::stop_token& stop) {
  const std::stop_source abandon;
  std::list<std::future<void>> open;
  std::deque<Caller> waiting;
  std::deque<Caller> strangers;
  const auto reject_overdue = [&](std::deque<Caller>& callers, bool is_allowed) {
    while (callers.size() > kMaxWaiting || (!callers.empty() && callers[0].deadline < Now())) {
      Reject(node, callers[0], is_allowed);
      callers.pop_front();
    }
  };
  while (!stop.stop_requested()) {
    if (Descriptor socket = listener.Accept(); socket.valid()) {
      if (const absl::StatusOr<Address> peer = PeerOf(socket.get()); peer.ok()) {
        (node.settings.callers.Admits(*peer) ? waiting : strangers)
            .push_back({std::move(socket), *peer, Now() + kWaitForPlace});
      }
    }
    open.remove_if([](const std::future<void>& served) {
      return served.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    while (!waiting.empty() && std::ssize(open) < node.settings.max_connections) {
      open.push_back(std::async(std::launch::async, Serve, std::ref(node),
                                std::move(waiting[0].socket), abandon.get_token()));
      waiting.pop_front();
    }
    node.open_associations = static_cast<int>(open.size());
    reject_overdue(waiting, true);
    reject_overdue(strangers, false);
  }

  listener.Close();
  LOG(INFO) << "stopping; " << open.size() << " associations are open";
  const auto deadline =
      std::chrono::steady_clock::now() + absl::ToChronoMilliseconds(node.settings.drain_timeout);
  for (const std::future<void>& served : open) served.wait_until(deadline);
  abandon.request_stop();
}

}  // namespace stillvox::client::node
