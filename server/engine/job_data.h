#ifndef STILLVOX_SERVER_ENGINE_JOB_DATA_H_
#define STILLVOX_SERVER_ENGINE_JOB_DATA_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "server/engine/backend.h"
#include "server/engine/job_memory.h"
#include "server/schedule/job_plan.h"

namespace stillvox {

// An admitted job's arrays: its inputs as they were sent, its outputs as they will be, and the
// seams between its tiles. Threads may use different tiles and slices at once; the engine's lock
// orders the rest.
class JobData {
 public:
  JobData(JobPlan plan, std::unique_ptr<JobMemory::Lease> memory)
      : plan_(std::move(plan)), memory_(std::move(memory)) {}

  const JobPlan& plan() const { return plan_; }

  template <typename T>
  std::span<T> array(const Region& region) const {
    return {reinterpret_cast<T*>(memory_->data() + region.offset), region.bytes / sizeof(T)};
  }

  FirstPass first_pass() const {
    return {plan_, array<std::byte>(plan_.findings), array<std::byte>(plan_.conclusion)};
  }

  JobMemory::Lease& memory() const { return *memory_; }

  // The NaN and infinite voxels of the image so far.
  int64_t non_finite_voxels() const { return non_finite_voxels_; }
  void AddNonFinite(int64_t voxels) { non_finite_voxels_ += voxels; }

 private:
  const JobPlan plan_;
  const std::unique_ptr<JobMemory::Lease> memory_;
  std::atomic<int64_t> non_finite_voxels_ = 0;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_JOB_DATA_H_
