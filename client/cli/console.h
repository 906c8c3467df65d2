#ifndef STILLVOX_CLIENT_CLI_CONSOLE_H_
#define STILLVOX_CLIENT_CLI_CONSOLE_H_

#include <mutex>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace stillvox::client {

// Results on stdout, and errors and progress on stderr: a bar on a terminal, and otherwise a line
// every ten seconds. Thread-safe.
class Console {
 public:
  Console(size_t tasks, bool quiet);
  ~Console();

  void SetProgress(size_t task, double fraction);
  void Say(std::string_view line);
  // Printed even when quiet.
  void Warn(std::string_view warning);
  void Complain(const absl::Status& error);

 private:
  void EraseBar();

  const bool quiet_;
  const bool terminal_;
  const absl::Time start_;
  std::mutex mutex_;
  std::vector<double> fractions_;
  double sum_ = 0;
  absl::Time next_draw_;
  bool bar_shown_ = false;
};

void PrintError(const absl::Status& error);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_CLI_CONSOLE_H_
