#ifndef STILLVOX_SERVER_ENGINE_CALL_H_
#define STILLVOX_SERVER_ENGINE_CALL_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/stripe_chunk.h"
#include "server/engine/client_arrays.h"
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

// One job from its first message to its status: the protocol, whatever carries it. Its voxels
// travel in order on its Denoise stream, in numbered chunks on that and its stripes, or not at all
// if the client hands over its arrays.
//
// Thread-safe. Each Transport::Read is answered by one of OnHeader to OnEndOfInput. `stream` is 0
// for the Denoise stream, and otherwise what Join gave.
class Call : public std::enable_shared_from_this<Call> {
 public:
  static constexpr int kMaxStripes = 15;

  // `on_end` is called just before the last Transport::Close; `services` lasts until then.
  Call(const CallServices& services, Transport& transport, std::string request_id, std::string peer,
       std::string stripe_key, std::function<void()> on_end);
  ~Call();

  void Start();
  // Makes `transport` a stripe, unless it fails. It sets `stream` before the first read.
  absl::Status Join(Transport& transport, int& stream);

  // Unless `stripe_chunk_bytes` is 0, the job is striped. Unless `mask_runs` is 0, it is packed if
  // its model allows.
  void OnHeader(absl::StatusOr<JobSpec> spec, int64_t stripe_chunk_bytes = 0,
                int64_t mask_runs = 0);
  void OnChunk(Input input, std::span<const std::span<const std::byte>> pieces);
  void OnStripeChunk(Input input, const StripeChunk& chunk, int stream);
  // Also ends the input. `arrays` is in use until the transport is closed.
  void OnArrays(ClientArrays& arrays);
  void OnTrailer(const Trailer& trailer);
  void OnBadMessage(const absl::Status& status, int stream = 0);
  void OnEndOfInput(int stream = 0);
  void OnWriteDone(int stream = 0);

  // Ends the call with an error, unless its outcome is settled or that stream has been closed.
  void Fail(const absl::Status& status, int stream = 0);
  // The same, unless its job has been admitted.
  void Refuse(Refusal reason, const absl::Status& status);
  // Ends the call if its client has stalled.
  void CheckStall();

 private:
  struct Pending;
  struct Active;
  using Lock = std::unique_lock<std::mutex>;

  struct Stream {
    // Null once it is closed.
    Transport* transport = nullptr;
    // Whether it has sent `accepted` or `joined`.
    bool announced = false;
    bool reading = false;
    bool writing = false;
    bool input_ended = false;
    // Of the chunk that is being written.
    int64_t writing_bytes = 0;
  };

  // Everything below needs the lock.
  // Runs `handle` for a message that was read, unless the outcome is settled; then goes on.
  void OnMessage(int stream, const std::function<absl::Status(Lock&)>& handle);
  absl::Status CheckOrder(std::string_view message, bool of_striped_job) const;
  absl::Status RequestAdmission(JobSpec spec, int64_t mask_runs);
  absl::Status Admit();
  // Runs `receive` without the lock, and queues the tiles that it completes.
  absl::Status Receive(Lock& lock, int64_t bytes, absl::FunctionRef<absl::Status(Upload&)> receive);
  std::function<void()> Waker();
  bool writing() const;
  bool MessageIsUnderWay() const;
  absl::Status StallError() const;
  void Settle(const absl::Status& status);
  // Does whatever can be done next, and gives up the lock.
  void Advance(Lock lock);
  // Closes the streams that have no more to do. True if none is left.
  bool CloseFinished(int64_t tiles_done);
  void StartCopies(int64_t tiles_done);
  void PostCopy(std::function<absl::Status(Lock&)> copy);
  Download::Piece NextPiece(int64_t tiles_done);
  // What that stream has to send other than voxels.
  std::optional<Response> NextNotice(int stream, const JobProgress& progress);
  void WriteNext(const JobProgress& progress, Lock lock);
  Summary Summarize(const JobProgress& progress);

  const CallServices& services_;
  const std::string stripe_key_;
  const std::function<void()> on_end_;

  std::mutex mutex_;
  CallReport report_;
  StallMeter stall_;
  // A job waits for memory, is active, or has sent its summary.
  std::unique_ptr<Pending> pending_;
  std::shared_ptr<Active> active_;
  bool summarized_ = false;
  std::optional<Seconds> retry_after_;
  std::vector<Stream> streams_;
  int64_t stripe_chunk_bytes_ = 0;
  // If the client has handed them over, and the number of copies to and from them that are running.
  ClientArrays* arrays_ = nullptr;
  int copies_ = 0;
  bool has_chunks_ = false;
  bool has_trailer_ = false;
  // report_.status is final.
  bool settled_ = false;
  bool closed_ = false;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_CALL_H_
