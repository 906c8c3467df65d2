#include "server/engine/core.h"

#include <utility>

#include "server/engine/model_check.h"

namespace stillvox {

Core::Core(const Options& options, const Clock& clock, const Executor& executor, Observer& observer)
    : executor_(executor),
      memory_(options.memory_budget, clock),
      models_(options.models, options.default_model),
      engine_(options.engine, clock, observer),
      calls_({engine_, memory_, models_, observer, clock, executor, options.stall},
             options.max_calls) {}

absl::Status Core::Start(Runtime& runtime) {
  runtime_ = &runtime;
  return engine_.Start(runtime);
}

ModelStore::Changes Core::RefreshModels(bool retry, Runtime* reference) {
  return models_.Refresh(
      [&](const std::filesystem::path& folder) {
        return LoadCheckedModel(folder, *runtime_, reference, engine_);
      },
      retry);
}

std::unique_ptr<Submission> Core::Submit(JobRequest request) {
  return std::make_unique<Submission>(calls_, executor_, std::move(request));
}

absl::Status Core::Tick() {
  calls_.CheckStalls();
  memory_.Trim();
  absl::Status health = engine_.CheckHealth();
  if (!health.ok()) calls_.Drain();
  return health;
}

}  // namespace stillvox
