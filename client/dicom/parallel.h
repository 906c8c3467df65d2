#ifndef STILLVOX_CLIENT_DICOM_PARALLEL_H_
#define STILLVOX_CLIENT_DICOM_PARALLEL_H_

#include <algorithm>
#include <atomic>
#include <functional>
#include <new>
#include <stop_token>
#include <thread>
#include <vector>

#include "absl/status/status.h"

namespace stillvox::client::dicom {

// Runs `task` for each index below `count` on a few threads, until one fails. Returns the error of
// the lowest index.
inline absl::Status ParallelFor(size_t count, const std::stop_token& stop,
                                const std::function<absl::Status(size_t)>& task) {
  std::vector<absl::Status> statuses(count);
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < count; i = next++) {
      try {
        statuses[i] = stop.stop_requested() ? absl::CancelledError("interrupted") : task(i);
      } catch (const std::bad_alloc&) {
        statuses[i] = absl::ResourceExhaustedError("out of memory");
      }
      if (!statuses[i].ok()) next = count;
    }
  };
  {
    constexpr size_t kMaxThreads = 8;
    const size_t threads =
        std::min({count, kMaxThreads, size_t{std::thread::hardware_concurrency()}});
    std::vector<std::jthread> others;
    for (size_t i = 1; i < threads; ++i) others.emplace_back(work);
    work();
  }
  const auto failed = std::ranges::find_if_not(statuses, &absl::Status::ok);
  return failed == statuses.end() ? absl::OkStatus() : *failed;
}

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_PARALLEL_H_
