#ifndef STILLVOX_TESTS_SUPPORT_LATE_QUEUE_H_
#define STILLVOX_TESTS_SUPPORT_LATE_QUEUE_H_

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "kernels/volume/queue.h"
#include "server/volume/extent.h"

namespace stillvox::testing {

// The CPU's queue, but it runs each step as late as a GPU may. Code that forgets to wait then gives
// wrong voxels, or uses memory that is no longer its own.
class LateQueue : public kernels::volume::Queue {
 public:
  // `after_wait` may change the outcome.
  explicit LateQueue(std::function<void(kernels::volume::Outcome&)> after_wait)
      : after_wait_(std::move(after_wait)) {}

  void Copy(void* to, const Box& to_box, const void* from, const Box& from_box,
            int64_t voxel_bytes) override {
    steps_.emplace_back([=, this] { cpu_->Copy(to, to_box, from, from_box, voxel_bytes); });
  }
  void Run(const kernels::volume::Cut& cut) override {
    steps_.emplace_back([=, this] { cpu_->Run(cut); });
  }
  void Run(const kernels::volume::Exclude& exclude) override {
    steps_.emplace_back([=, this] { cpu_->Run(exclude); });
  }
  void Run(const kernels::volume::Scale& scale) override {
    steps_.emplace_back([=, this] { cpu_->Run(scale); });
  }
  void Run(const kernels::volume::Finish& finish) override {
    steps_.emplace_back([=, this] { cpu_->Run(finish); });
  }
  void FillHoles(const Extent& extent, float* values, float* scratch) override {
    steps_.emplace_back([=, this] { cpu_->FillHoles(extent, values, scratch); });
  }
  std::shared_ptr<void> PageLock(std::span<std::byte> /*memory*/) override { return nullptr; }

  kernels::volume::Outcome Wait() override {
    CatchUp();
    kernels::volume::Outcome outcome = cpu_->Wait();
    after_wait_(outcome);
    return outcome;
  }

  void CatchUp() {
    for (const auto& step : std::exchange(steps_, {})) step();
  }

 private:
  const std::function<void(kernels::volume::Outcome&)> after_wait_;
  const std::unique_ptr<Queue> cpu_ = kernels::volume::NewCpuQueue();
  std::vector<std::function<void()>> steps_;
};

}  // namespace stillvox::testing

#endif  // STILLVOX_TESTS_SUPPORT_LATE_QUEUE_H_
