#ifndef STILLVOX_SERVER_ENGINE_CALL_H_
#define STILLVOX_SERVER_ENGINE_CALL_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/engine/engine.h"
#include "server/engine/job_memory.h"
#include "server/engine/model_store.h"
#include "server/engine/transport.h"
#include "server/engine/upload.h"
#include "server/schedule/stall_meter.h"

namespace stillvox {

// Runs a function soon, on another thread.
using Executor = std::function<void(std::function<void()>)>;

// What all calls share.
struct CallServices {
  Engine& engine;
  JobMemory& memory;
  const ModelStore& models;
  Observer& observer;
  Clock clock;
  Executor executor;
  StallRule stall;
};

// One Denoise stream from its first message to its status: the protocol, whatever carries it.
// Thread-safe. Each Transport::Read is answered by one of OnHeader to OnEndOfInput.
class Call : public std::enable_shared_from_this<Call> {
 public:
  // `on_end` is called just before Transport::Close; `services` lasts until then.
  Call(const CallServices& services, Transport& transport, std::string request_id, std::string peer,
       std::function<void(const Call*)> on_end);
  ~Call();

  void Start();

  void OnHeader(absl::StatusOr<JobSpec> spec);
  void OnChunk(Input input, std::span<const std::span<const std::byte>> pieces);
  void OnTrailer(const Trailer& trailer);
  void OnBadMessage(const absl::Status& status);
  void OnEndOfInput();
  void OnWriteDone();

  // Ends the call with an error, unless its outcome is settled.
  void Fail(const absl::Status& status);
  // The same, unless its job has been admitted.
  void Refuse(Refusal reason, const absl::Status& status);
  // Ends the call if its client has stalled.
  void CheckStall();

 private:
  struct Pending;
  struct Active;
  using Lock = std::unique_lock<std::mutex>;

  // Everything below needs the lock.
  // Runs `handle` for a message that was read, unless the outcome is settled; then goes on.
  void OnMessage(const std::function<absl::Status(Lock&)>& handle);
  absl::Status CheckOrder(std::string_view message) const;
  absl::Status RequestAdmission(JobSpec spec);
  absl::Status Admit();
  std::function<void()> Waker();
  bool MessageIsUnderWay() const;
  absl::Status StallError() const;
  void Settle(const absl::Status& status);
  // Does whatever can be done next, and gives up the lock.
  void Advance(Lock lock);
  void WriteNext(const JobProgress& progress, Lock lock);
  Summary Summarize(const JobProgress& progress);

  const CallServices& services_;
  Transport& transport_;
  const std::function<void(const Call*)> on_end_;

  std::mutex mutex_;
  CallReport report_;
  StallMeter stall_;
  // A job waits for memory, is active, or has sent its summary.
  std::unique_ptr<Pending> pending_;
  std::shared_ptr<Active> active_;
  bool summarized_ = false;
  std::optional<Seconds> retry_after_;
  bool reading_ = false;
  bool writing_ = false;
  // Of the chunk that is being written.
  int64_t writing_bytes_ = 0;
  bool has_trailer_ = false;
  bool input_ended_ = false;
  // report_.status is final.
  bool settled_ = false;
  bool closed_ = false;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_CALL_H_
