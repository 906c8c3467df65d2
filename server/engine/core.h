#ifndef STILLVOX_SERVER_ENGINE_CORE_H_
#define STILLVOX_SERVER_ENGINE_CORE_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "server/engine/call_registry.h"
#include "server/engine/submission.h"

namespace stillvox {

// Everything between a transport and a Runtime: the models, the jobs' memory, the workers and the
// open calls. A program in the same process uses Submit. A transport that streams opens its calls
// in calls(). Thread-safe, except that only one thread may start it and refresh its models.
//
//   Core core({.models = folder}, Time::clock::now, pool.executor(), observer);
//   core.Start(runtime);
//   core.RefreshModels(/*retry=*/true);
//   core.calls().Serve();
//   absl::StatusOr<Summary> summary = core.Submit({spec, {image}, {denoised}})->Wait();
class Core {
 public:
  struct Options {
    std::filesystem::path models;
    // As ModelStore takes it.
    std::string default_model;
    Engine::Options engine;
    int64_t memory_budget = int64_t{1} << 30;
    int64_t max_calls = 1024;
    StallRule stall;
  };

  // The executor's threads and the observer outlive the core, and the core outlives its calls.
  Core(const Options& options, const Clock& clock, const Executor& executor, Observer& observer);

  // Starts the workers, once. `runtime` outlives the core.
  absl::Status Start(Runtime& runtime);
  // After Start: as ModelStore::Refresh, with each model checked on every worker. `reference`, if
  // not null, gives the known answers.
  ModelStore::Changes RefreshModels(bool retry, Runtime* reference = nullptr);

  // Returns at once. The job is admitted, scheduled, refused and reported like any other.
  std::unique_ptr<Submission> Submit(JobRequest request);

  // Does what time calls for, about ten times a second. An error means that a device is lost, and
  // that the core has begun to drain.
  absl::Status Tick();

  CallRegistry& calls() { return calls_; }
  const CallRegistry& calls() const { return calls_; }
  JobMemory& memory() { return memory_; }
  const JobMemory& memory() const { return memory_; }
  const ModelStore& models() const { return models_; }
  const Engine& engine() const { return engine_; }

 private:
  const Executor executor_;
  Runtime* runtime_ = nullptr;
  JobMemory memory_;
  ModelStore models_;
  Engine engine_;
  CallRegistry calls_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_CORE_H_
