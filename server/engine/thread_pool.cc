#include "server/engine/thread_pool.h"

#include <utility>

namespace stillvox {

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  for (std::jthread& thread : threads_)
    thread = std::jthread(std::bind_front(&ThreadPool::Loop, this));
}

void ThreadPool::Post(std::function<void()> function) {
  const std::lock_guard lock(mutex_);
  ++unfinished_;
  functions_.push_back(std::move(function));
  posted_.notify_one();
}

void ThreadPool::AwaitIdle() {
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [this] { return unfinished_ == 0; });
}

void ThreadPool::Loop(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [this] { return !functions_.empty(); })) {
    std::function<void()> function = std::move(functions_.front());
    functions_.pop_front();
    lock.unlock();
    std::exchange(function, nullptr)();
    lock.lock();
    if (--unfinished_ == 0) idle_.notify_all();
  }
}

}  // namespace stillvox
