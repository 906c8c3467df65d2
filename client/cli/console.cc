#include "client/cli/console.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

namespace stillvox::client {
namespace {

constexpr absl::Duration kLineInterval = absl::Seconds(10);
constexpr absl::Duration kBarInterval = absl::Milliseconds(100);
constexpr int kBarWidth = 30;

}  // namespace

Console::Console(size_t tasks, bool quiet)
    : quiet_(quiet),
      terminal_(isatty(STDERR_FILENO) != 0),
      start_(absl::Now()),
      fractions_(tasks),
      next_draw_(terminal_ ? start_ : start_ + kLineInterval) {}

Console::~Console() { EraseBar(); }

void Console::SetProgress(size_t task, double fraction) {
  const std::lock_guard lock(mutex_);
  sum_ += fraction - std::exchange(fractions_[task], fraction);
  const absl::Time now = absl::Now();
  if (quiet_ || now < next_draw_) return;
  next_draw_ = now + (terminal_ ? kBarInterval : kLineInterval);
  const double done = std::clamp(sum_ / static_cast<double>(fractions_.size()), 0.0, 1.0);
  const auto filled = static_cast<int>(done * kBarWidth);
  absl::FPrintF(stderr, "%s[%s%s] %3.0f%%  %.0f s%s", terminal_ ? "\r" : "",
                std::string(filled, '#'), std::string(kBarWidth - filled, '.'), 100 * done,
                absl::ToDoubleSeconds(now - start_), terminal_ ? "" : "\n");
  bar_shown_ = terminal_;
}

void Console::Say(std::string_view line) {
  if (quiet_) return;
  const std::lock_guard lock(mutex_);
  EraseBar();
  absl::PrintF("%s\n", line);
  std::fflush(stdout);
}

void Console::Warn(std::string_view warning) {
  const std::lock_guard lock(mutex_);
  EraseBar();
  absl::FPrintF(stderr, "stillvox: warning: %s\n", warning);
}

void Console::Complain(const absl::Status& error) {
  const std::lock_guard lock(mutex_);
  EraseBar();
  PrintError(error);
}

void Console::EraseBar() {
  if (std::exchange(bar_shown_, false)) std::fputs("\r\033[K", stderr);
}

void PrintError(const absl::Status& error) {
  absl::FPrintF(stderr, "stillvox: error: %s\n", error.message());
}

}  // namespace stillvox::client
