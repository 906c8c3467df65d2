#ifndef STILLVOX_CLIENT_CLI_BATCH_H_
#define STILLVOX_CLIENT_CLI_BATCH_H_

#include <atomic>
#include <functional>
#include <stop_token>
#include <string>

#include "client/cli/connection.h"
#include "client/cli/console.h"
#include "client/cli/denoise.h"

namespace stillvox::client {

// Runs a command's tasks, several at once, and goes on past those that fail. Tasks may call every
// member but Run().
class Batch {
 public:
  Batch(size_t tasks, const DenoiseSettings& settings, Connection& connection, std::stop_token stop)
      : tasks_(tasks),
        settings_(settings),
        connection_(connection),
        stop_(std::move(stop)),
        console_(tasks, settings.quiet) {}

  // Prints the errors that `task` returns, and says how many tasks succeeded.
  size_t Run(const std::function<absl::Status(size_t index)>& task);

  // The model that the settings name. Waits for the server.
  absl::StatusOr<const ModelInfo*> Model();
  // After Model(). An error that is the job's own names `subject`.
  absl::StatusOr<Result> Send(const Job& job, size_t index, const std::string& subject);
  // The same, and prints the result's warnings.
  absl::StatusOr<Result> Denoise(const Job& job, size_t index, const std::string& subject);
  // For an error that every task would meet: it ends the batch, and is told once.
  absl::Status GiveUp(const absl::Status& status);

  bool interrupted() const { return stop_.stop_requested(); }
  bool ended_early() const { return hopeless_ || interrupted(); }
  Console& console() { return console_; }
  bool shares_memory() const { return connection_.SharesMemory(); }

 private:
  const size_t tasks_;
  const DenoiseSettings& settings_;
  Connection& connection_;
  const std::stop_token stop_;
  Console console_;
  std::atomic<bool> hopeless_ = false;
};

// One file that is too large for the memory must not end the others.
absl::Status CatchOutOfMemory(const std::string& subject,
                              const std::function<absl::Status()>& work);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_CLI_BATCH_H_
