#ifndef STILLVOX_SERVER_ENGINE_THREAD_POOL_H_
#define STILLVOX_SERVER_ENGINE_THREAD_POOL_H_

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "server/engine/call.h"

namespace stillvox {

// An Executor for a program that has none of its own. Thread-safe.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);

  Executor executor() {
    return [this](std::function<void()> function) { Post(std::move(function)); };
  }
  void Post(std::function<void()> function);
  // Waits until everything that has been posted has run.
  void AwaitIdle();

 private:
  void Loop(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::condition_variable idle_;
  std::deque<std::function<void()>> functions_;
  int unfinished_ = 0;
  // Last, so that they end before anything that they use.
  std::vector<std::jthread> threads_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_THREAD_POOL_H_
