#include "client/cli/batch.h"

#include <algorithm>
#include <thread>

#include "client/library/errors.h"

namespace stillvox::client {

size_t Batch::Run(const std::function<absl::Status(size_t index)>& task) {
  std::atomic<size_t> next = 0;
  std::atomic<size_t> succeeded = 0;
  const auto work = [&] {
    for (size_t i = next++; i < tasks_ && !ended_early(); i = next++) {
      const absl::Status status = task(i);
      console_.SetProgress(i, 1);
      if (status.ok()) {
        ++succeeded;
      } else if (!interrupted() && !status.message().empty()) {
        console_.Complain(status);
      }
    }
  };
  {
    // With several files under way, one is read or written while another is on the server.
    std::vector<std::jthread> workers(std::min<size_t>(settings_.files_at_once, tasks_));
    for (std::jthread& worker : workers) worker = std::jthread(work);
  }
  if (succeeded < tasks_ && interrupted()) console_.Complain(absl::CancelledError("interrupted"));
  return succeeded;
}

absl::StatusOr<const ModelInfo*> Batch::Model() {
  const absl::StatusOr<Service>& service = connection_.Get();
  if (!service.ok()) return GiveUp(service.status());
  const absl::StatusOr<const ModelInfo*> model = FindModel(service->models, settings_.job);
  if (!model.ok()) return GiveUp(model.status());
  return *model;
}

absl::StatusOr<Result> Batch::Send(const Job& job, size_t index, const std::string& subject) {
  absl::StatusOr<Result> result = connection_.Get()->client.Denoise(
      job, {settings_.timeout, stop_,
            [&](const Progress& progress) { console_.SetProgress(index, progress.Fraction()); }});
  if (const absl::Status lost = connection_.CheckLost(result.status()); !lost.ok()) {
    return GiveUp(lost);
  }
  ABSL_RETURN_IF_ERROR(About(subject, result.status()));
  return result;
}

absl::StatusOr<Result> Batch::Denoise(const Job& job, size_t index, const std::string& subject) {
  ABSL_ASSIGN_OR_RETURN(Result result, Send(job, index, subject));
  for (const std::string& warning : result.warnings) {
    console_.Warn(absl::StrCat(subject, ": ", warning));
  }
  return result;
}

absl::Status Batch::GiveUp(const absl::Status& status) {
  return hopeless_.exchange(true) ? absl::AbortedError("") : status;
}

absl::Status CatchOutOfMemory(const std::string& subject,
                              const std::function<absl::Status()>& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError(subject + ": out of memory");
  }
}

}  // namespace stillvox::client
