#ifndef STILLVOX_SERVER_ENGINE_SUBMISSION_H_
#define STILLVOX_SERVER_ENGINE_SUBMISSION_H_

#include <array>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/call_registry.h"

namespace stillvox {

// A job whose arrays lie in this process. They are laid out as denoise.proto says, and are in use
// until Submission::Wait has returned.
struct JobRequest {
  JobSpec spec;
  // By Input. Those that the spec does not announce are empty.
  std::array<std::span<const std::byte>, kInputCount> inputs;
  // One of the exact size for each of the spec's outputs, or for the default one. After an error
  // they may hold a part of the result.
  std::vector<std::span<std::byte>> outputs;
  // Optional. Called on the executor, one call at a time, if the job has several tiles. It may
  // cancel the job, but must not wait for it.
  std::function<void(const Progress&)> on_progress;
};

// A job that was submitted in this process. Thread-safe.
class Submission final : private Transport {
 public:
  Submission(CallRegistry& calls, Executor executor, JobRequest request);
  // Cancels the job, and waits for it.
  ~Submission() override;

  // The job ends as CANCELLED, unless its outcome is settled.
  void Cancel();
  // Not on the executor's threads, which do the copying. Errors are those of denoise.proto.
  absl::StatusOr<Summary> Wait();

 private:
  void Read() override;
  void Write(Response response) override;
  // A write ends by itself.
  void Abort() override {}
  void Close(const Ending& ending) override;

  void Post(std::function<void()> step);
  void SendNext();
  absl::Status Receive(const Response& response);
  absl::Status CheckOutputs(const Accepted& accepted) const;

  const Executor executor_;
  std::shared_ptr<Call> call_;
  // What is left to send and to fill. The read in flight has the inputs, and the write the rest.
  JobRequest request_;
  bool sent_header_ = false;
  Summary summary_;

  std::mutex mutex_;
  std::condition_variable ended_;
  int running_steps_ = 0;
  std::optional<absl::Status> status_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_SUBMISSION_H_
