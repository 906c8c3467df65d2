#ifndef STILLVOX_CLIENT_MRD_EXAM_H_
#define STILLVOX_CLIENT_MRD_EXAM_H_

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/mrd/outbox.h"

namespace stillvox::client::mrd {

// Sorts one connection's messages into parcels. Every image, waveform, array and acquisition ends
// up in exactly one. It knows neither sockets nor threads.
class Exam {
 public:
  Exam(Parameters defaults, std::function<void(Parcel)> dispatch)
      : parameters_(std::move(defaults)), outbox_(std::move(dispatch)) {}

  // Returns any warning for the log, which quotes nothing of the message.
  std::optional<std::string_view> Add(std::string message);
  // Dispatches what is waiting, and then unfinished volumes, oldest first, until what is left takes
  // at most `memory`. Returns a warning the first time that it cuts a volume short.
  std::optional<std::string_view> Shrink(uint64_t memory);
  // Dispatches everything.
  void Flush();
  // If no message has begun by then, call StopWaiting: a volume is waiting for its g-factor.
  absl::Time deadline() const { return outbox_.deadline(); }
  void StopWaiting() { outbox_.StopWaiting(); }
  // Dispatches a warning for the scanner.
  void Warn(std::string_view warning);

  // Of all that has not been dispatched, and of the g-factor images that are kept.
  uint64_t memory() const { return memory_ + outbox_.memory(); }

 private:
  using Key = std::array<uint16_t, 7>;
  struct Group {
    Key key;
    std::vector<std::string> images;
  };

  void AddImage(std::string message);
  void Dispatch(std::list<Group>::iterator group);
  // Dispatches it, or keeps it with the earlier volumes of its series.
  void AddVolume(Parcel volume);
  void DispatchOldestSeries();

  Parameters parameters_;
  Outbox outbox_;
  std::list<Group> groups_;  // Oldest first.
  std::map<Key, std::list<Group>::iterator> by_key_;
  std::list<Parcel> series_;  // Joint ones that may still grow, oldest first.
  uint64_t memory_ = 0;       // Of the groups and the series.
  bool warned_of_memory_ = false;
};

}  // namespace stillvox::client::mrd

#endif  // STILLVOX_CLIENT_MRD_EXAM_H_
