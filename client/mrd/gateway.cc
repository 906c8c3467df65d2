#include "client/mrd/gateway.h"

#include <atomic>
#include <deque>
#include <future>
#include <list>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/mrd/message.h"

namespace stillvox::client::mrd {
namespace {

// The most connections in each of the states that hold no images: waiting, refused and closing.
constexpr int kMaxIdle = 64;
// The end of a connection that was just dropped takes a moment to be seen.
constexpr absl::Duration kWaitForPlace = absl::Milliseconds(500);

// Sockets, each with the time until which it is kept.
using Sockets = std::deque<std::pair<absl::Time, Socket>>;

void Refuse(const Socket& socket, const std::string& reason) {
  LOG(WARNING) << "refused a connection: " << reason;
  socket.Write(Farewell(absl::UnavailableError(reason)), absl::ZeroDuration(), {}).IgnoreError();
  socket.EndWriting();
}

bool IsDue(const Sockets& sockets) {
  return std::ssize(sockets) > kMaxIdle || (!sockets.empty() && sockets[0].first < absl::Now());
}

}  // namespace

void Serve(Listener listener, const Settings& settings, Denoiser& denoiser,
           const std::stop_token& stop) {
  const std::stop_source hurry;
  const std::stop_source abandon;
  // Those of `open` that are not merely closing.
  std::atomic<int> exams = 0;
  std::list<std::future<void>> open;
  Sockets waiting;
  // These stay open for a while, so that their peers can read why they were refused.
  Sockets refused;
  for (uint64_t number = 1; !stop.stop_requested();) {
    if (Descriptor fd = listener.Accept(); fd.valid()) {
      waiting.emplace_back(absl::Now() + kWaitForPlace, Socket(std::move(fd)));
    }
    open.remove_if([](const std::future<void>& served) {
      return served.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    for (; !waiting.empty() && exams < settings.max_connections &&
           std::ssize(open) < settings.max_connections + kMaxIdle;
         waiting.pop_front()) {
      ++exams;
      open.push_back(std::async(
          std::launch::async, [&, id = number++, socket = std::move(waiting[0].second)]() mutable {
            ServeConnection(id, std::move(socket), settings, denoiser, hurry.get_token(),
                            abandon.get_token(), [&] { --exams; });
          }));
    }
    for (; IsDue(waiting); waiting.pop_front()) {
      Refuse(waiting[0].second,
             absl::StrCat("already serving ", exams.load(),
                          " connections; try later, or raise --max-connections"));
      refused.emplace_back(absl::Now() + kLinger, std::move(waiting[0].second));
    }
    while (IsDue(refused)) refused.pop_front();
  }

  for (const auto& [until, socket] : waiting) Refuse(socket, "the gateway is shutting down");
  listener.Close();
  LOG(INFO) << "stopping; " << open.size() << " connections are open";
  for (const auto& [grace, next] : {std::pair(settings.drain_timeout, hurry), {kLinger, abandon}}) {
    const auto deadline = absl::ToChronoTime(absl::Now() + grace);
    for (const std::future<void>& served : open) served.wait_until(deadline);
    next.request_stop();
  }
}

}  // namespace stillvox::client::mrd
