#include "server/engine/engine.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/engine/staged_tile.h"

namespace stillvox {
namespace {

struct DeviceDefaults {
  int workers;
  BatchLimits batch;
  Seconds watchdog_timeout;
};

// On a GPU one worker uploads and one downloads while the third computes. The CPU's backend uses
// every core by itself, and gains nothing from a large batch.
constexpr DeviceDefaults kGpu{3, {4 << 20, 32}, Seconds(20)};
constexpr DeviceDefaults kCpu{1, {256 << 10, 32}, Seconds(900)};

// This many batches keep a GPU busy, and each has a cost whatever its size. A further one therefore
// waits until it is full or one of them ends, unless it is urgent.
constexpr int kBatchesThatBusyAGpu = 2;

// A backend's first run loads libraries and chooses algorithms.
constexpr Seconds kLeastChoreTimeout(180);
// The pace follows about the last 30 batches.
constexpr double kPaceDecay = 0.97;

template <typename T>
T Or(T value, T fallback) {
  return value == T{} ? fallback : value;
}

Time After(Time time, Seconds delay) {
  return time + std::chrono::duration_cast<Time::duration>(delay);
}

}  // namespace

Job::Job(JobPlan job_plan, std::unique_ptr<JobMemory::Lease> memory,
         std::shared_ptr<const Model> weights, std::function<void()> on_progress)
    : data_(std::move(job_plan), std::move(memory)),
      weights_(std::move(weights)),
      on_progress_(std::move(on_progress)) {
  plan = &data_.plan();
  model = weights_.get();
  pass = plan->opening_pass();
}

Engine::Engine(const Options& options, Clock clock, Observer& observer)
    : options_(options), clock_(std::move(clock)), observer_(observer) {}

Engine::~Engine() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_or_stop_.notify_all();
  for (const auto& worker : workers_) worker->thread.join();
}

absl::Status Engine::Start(Runtime& runtime) {
  std::vector<Device> devices;
  std::vector<std::unique_ptr<Worker>> workers;
  for (int index = 0; index < runtime.device_count(); ++index) {
    const DeviceDefaults& defaults = runtime.is_gpu(index) ? kGpu : kCpu;
    const BatchLimits batch{Or(options_.batch.voxels, defaults.batch.voxels),
                            Or(options_.batch.tiles, defaults.batch.tiles)};
    devices.push_back({batch, Or(options_.watchdog_timeout, defaults.watchdog_timeout)});
    // A complex tile has two parts.
    const int64_t staging = StagingBytes({std::max(batch.voxels, 2 * kMaxTileVoxels), batch.tiles});
    const int count =
        Or(options_.workers_per_device, runtime.WorkersThatFit(index, defaults.workers));
    for (int i = 0; i < count; ++i) {
      ABSL_ASSIGN_OR_RETURN(auto backend, runtime.NewBackend(index, staging));
      workers.push_back(std::make_unique<Worker>(Worker{index, std::move(backend)}));
    }
  }
  const std::lock_guard lock(mutex_);
  runtime_ = &runtime;
  devices_ = std::move(devices);
  workers_ = std::move(workers);
  for (const auto& worker : workers_) {
    worker->thread = std::thread(&Engine::Loop, this, std::ref(*worker));
  }
  return absl::OkStatus();
}

absl::Status Engine::OnEachWorker(const Chore& chore) {
  std::unique_lock lock(mutex_);
  chore_ = chore;
  chore_status_ = absl::OkStatus();
  // One worker at a time, so that the others keep serving.
  for (const auto& worker : workers_) {
    if (!chore_status_.ok()) break;
    worker->has_chore = true;
    work_or_stop_.notify_all();
    chore_done_.wait(lock, [&] { return !worker->has_chore; });
  }
  chore_ = nullptr;
  return chore_status_;
}

void Engine::RunChore(Worker& worker, std::unique_lock<std::mutex>& lock) {
  const Seconds timeout = std::max(devices_[worker.device].watchdog_timeout, kLeastChoreTimeout);
  worker.deadline = After(clock_(), timeout);
  absl::Status status = health_;
  lock.unlock();
  if (status.ok()) status = chore_(*worker.backend, worker.device);
  lock.lock();
  if (absl::IsUnavailable(status)) Break(status);
  worker.deadline.reset();
  worker.has_chore = false;
  chore_status_ = status;
  chore_done_.notify_all();
}

void Engine::Add(Job& job) {
  const std::lock_guard lock(mutex_);
  jobs_.insert(&job);
  job.status_ = health_;
}

void Engine::Remove(Job& job) {
  const std::lock_guard lock(mutex_);
  jobs_.erase(&job);
  job.status_.Update(absl::CancelledError());
  Requeue(job);
}

void Engine::Offer(Job& job, int64_t tiles, const NoiseChoice& noise) {
  const std::lock_guard lock(mutex_);
  if (tiles > 0 && !job.first_ready_) job.first_ready_ = clock_();
  if (noise.model != job.noise_.model) job.stale_ = true;
  job.noise_ = noise;
  job.offered_ = tiles;
  Requeue(job);
}

void Engine::Requeue(Job& job) {
  if (!job.status_.ok() || job.stale_) {
    queue_.Remove(job);
    if (!job.status_.ok() || job.is_with_a_worker()) return;
    job.next = job.ready = job.claimed_ = 0;
    job.pass = job.plan->opening_pass();
    job.stale_ = false;
  }
  if (job.offered_ <= job.ready) return;
  queue_.Offer(job, job.offered_);
  // The worker of a busy GPU may leave the tiles to another's.
  work_or_stop_.notify_all();
}

JobProgress Engine::Progress(const Job& job) const {
  const std::lock_guard lock(mutex_);
  JobProgress progress{.status = job.status_,
                       .busy = job.next < job.ready || job.is_with_a_worker()};
  if (job.status_.ok() && job.noise_.settled && !job.stale_) {
    progress.tiles_done = job.blending_.empty() ? job.claimed_ : *job.blending_.begin();
  }
  if (job.last_ended_) {
    progress.queue = *job.first_started_ - *job.first_ready_;
    progress.compute = *job.last_ended_ - *job.first_started_;
  }
  return progress;
}

void Engine::Loop(Worker& worker) {
  std::unique_lock lock(mutex_);
  const Device& device = devices_[worker.device];
  const bool is_gpu = runtime_->is_gpu(worker.device);
  const auto should_start = [&] {
    if (queue_.tiles() == 0) return false;
    if (!is_gpu || device.running < kBatchesThatBusyAGpu) return true;
    int64_t voxels = 0;
    for (const Job* job : jobs_) {
      if (job->next == job->ready) continue;
      const JobPlan& plan = *job->plan;
      const int64_t size = plan.SizeOf(plan.tile(job->next));
      voxels += size * (job->ready - job->next);
      if (voxels + size > device.batch.voxels) return true;
      if (plan.spec.priority == Priority::kUrgent) return true;
    }
    return queue_.tiles() >= device.batch.tiles;
  };
  while (true) {
    work_or_stop_.wait(lock, [&] { return stopping_ || worker.has_chore || should_start(); });
    if (stopping_) return;
    if (worker.has_chore) {
      RunChore(worker, lock);
      continue;
    }
    std::vector<Work> batch = TakeBatch(worker);
    lock.unlock();
    Compute(worker, batch);
    Complete(worker, std::move(batch));
    lock.lock();
  }
}

std::vector<Engine::Work> Engine::TakeBatch(const Worker& worker) {
  std::vector<Work> batch;
  for (const TileQueue::Pick& pick : queue_.NextBatch(devices_[worker.device].batch)) {
    Job& job = *static_cast<Job*>(pick.entry);
    job.running_.insert(pick.tile);
    if (!job.first_started_) job.first_started_ = clock_();
    batch.push_back({job.shared_from_this(), pick.tile, job.pass, job.noise_.model});
  }
  return batch;
}

void Engine::Compute(Worker& worker, std::span<Work> batch) {
  std::unique_lock lock(mutex_);
  Device& device = devices_[worker.device];
  const Time start = clock_();
  worker.deadline = After(start, device.watchdog_timeout);
  CountBusy(device, +1);
  lock.unlock();
  BatchReport report;
  const absl::Status status = RunBatch(worker, batch, report);
  lock.lock();
  CountBusy(device, -1);
  worker.deadline.reset();
  for (const Work& work : batch) {
    const JobPlan& plan = *work.job->plan;
    device.recent_voxels += plan.tile(work.tile).box.voxels() * plan.parts() * plan.stack_frames();
  }
  device.recent_voxels *= kPaceDecay;
  device.recent_busy *= kPaceDecay;
  if (absl::IsUnavailable(status)) Break(status);
  lock.unlock();

  if (report.tiles > 0) {
    report.fill = std::clamp(static_cast<double>(report.voxels) / device.batch.voxels,
                             static_cast<double>(report.tiles) / device.batch.tiles, 1.0);
    report.duration = clock_() - start;
    observer_.OnBatch(report);
  }
  if (batch.size() == 1) {
    batch[0].status = status;
  } else if (!status.ok()) {
    // Alone, only the tile that caused the error fails.
    for (Work& work : batch) Compute(worker, {&work, 1});
  }
}

absl::Status Engine::RunBatch(Worker& worker, std::span<Work> batch, BatchReport& report) {
  Backend& backend = *worker.backend;
  std::span<std::byte> staging = backend.staging();
  std::vector<StagedTile> staged;
  staged.reserve(batch.size());
  for (const Work& work : batch) {
    staged.emplace_back(work.job->data_, work.tile, work.pass, work.noise_model, backend.queue(),
                        staging);
  }

  // Staging takes long enough for a job to have been cancelled meanwhile.
  std::vector<const StagedTile*> wanted;
  std::vector<TileTask> tasks;
  std::set<const Job*> jobs;
  {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < batch.size(); ++i) {
      if (!batch[i].job->status_.ok()) continue;
      wanted.push_back(&staged[i]);
      if (staged[i].tasks().empty()) continue;
      tasks.insert(tasks.end(), staged[i].tasks().begin(), staged[i].tasks().end());
      jobs.insert(batch[i].job.get());
      ++report.tiles;
    }
  }
  const Model& model = *batch[0].job->weights_;
  report.jobs = std::ssize(jobs);
  for (const TileTask& task : tasks) {
    report.voxels +=
        task.extent.voxels() * task.parts * task.frames * model.info().signature.widest();
  }

  absl::Status status = tasks.empty() ? absl::OkStatus() : backend.Run(model, tasks);
  if (status.ok() && batch[0].pass == Pass::kMain) {
    for (std::span<const TileTask> rest = tasks; const StagedTile* tile : wanted) {
      tile->Store(rest.first(tile->tasks().size()));
      rest = rest.subspan(tile->tasks().size());
    }
  }
  // Also after an error, since the device may still be using the jobs' memory.
  status.Update(WaitFor(backend.queue()));
  return status;
}

void Engine::CountBusy(Device& device, int change) {
  const Time now = clock_();
  if (device.running > 0) {
    device.busy += now - device.changed;
    device.recent_busy += now - device.changed;
  }
  device.changed = now;
  device.running += change;
  if (change < 0 && queue_.tiles() > 0) work_or_stop_.notify_all();
}

void Engine::RunStep(Worker& worker, Job& job, std::unique_lock<std::mutex>& lock,
                     const std::function<absl::Status()>& step) {
  worker.deadline = After(clock_(), devices_[worker.device].watchdog_timeout);
  lock.unlock();
  absl::Status status = step();
  const absl::Status waited = WaitFor(worker.backend->queue());
  if (status.ok() || absl::IsUnavailable(waited)) status = waited;
  lock.lock();
  worker.deadline.reset();
  if (absl::IsUnavailable(status)) Break(status);
  if (!job.stale_) job.status_.Update(status);
}

void Engine::ConcludeFirstPass(Worker& worker, Job& job, std::unique_lock<std::mutex>& lock) {
  if (job.next < job.plan->tiles() || job.is_with_a_worker() || !job.status_.ok() || job.stale_)
    return;
  job.concluding_ = true;
  RunStep(worker, job, lock, [&] {
    const FirstPass pass = job.data_.first_pass();
    std::ranges::fill(pass.conclusion, std::byte{0});
    return worker.backend->Conclude(*job.weights_, pass);
  });
  job.concluding_ = false;
  job.pass = Pass::kMain;
  job.next = job.ready = 0;
}

void Engine::BlendSeams(Worker& worker, Job& job, std::unique_lock<std::mutex>& lock) {
  // The seams below a tile are complete once it and all tiles before it are stored.
  const int64_t first = job.claimed_;
  const int64_t end = job.running_.empty() ? job.next : *job.running_.begin();
  job.claimed_ = end;
  if (first == end || job.plan->seams.bytes == 0) return;
  job.blending_.insert(first);
  for (int64_t tile = first; tile < end && job.status_.ok() && !job.stale_; ++tile) {
    RunStep(worker, job, lock, [&] {
      BlendSeamsBelow(job.data_, tile, worker.backend->queue(), worker.backend->staging());
      return absl::OkStatus();
    });
  }
  job.blending_.erase(first);
}

void Engine::Complete(Worker& worker, std::vector<Work> batch) {
  std::vector<std::function<void()>> notices;
  {
    std::unique_lock lock(mutex_);
    for (size_t i = 0; i < batch.size(); ++i) {
      Job& job = *batch[i].job;
      job.running_.erase(batch[i].tile);
      if (!job.stale_) job.status_.Update(batch[i].status);
      if (i + 1 < batch.size() && batch[i + 1].job.get() == &job) continue;
      if (job.pass == Pass::kFirst) {
        ConcludeFirstPass(worker, job, lock);
      } else {
        BlendSeams(worker, job, lock);
      }
      job.last_ended_ = clock_();
      Requeue(job);
      notices.push_back(job.on_progress_);
    }
  }
  // A job's memory is free by the time its client hears that it has ended.
  batch.clear();
  for (const auto& notify : notices) notify();
}

void Engine::Break(const absl::Status& cause) {
  if (!health_.ok()) return;
  health_ = absl::UnavailableError(absl::StrCat("the server lost a device: ", cause.message()));
  for (Job* job : jobs_) {
    job->status_.Update(health_);
    Requeue(*job);
    job->on_progress_();
  }
}

absl::Status Engine::CheckHealth() {
  const std::lock_guard lock(mutex_);
  for (const auto& worker : workers_) {
    if (worker->deadline && clock_() > *worker->deadline) {
      Break(absl::UnavailableError(absl::StrCat(runtime_->device_name(worker->device),
                                                " did not answer within --watchdog-timeout")));
    }
  }
  return health_;
}

Seconds Engine::Backlog() const {
  const std::lock_guard lock(mutex_);
  double voxels_per_second = 0;
  for (const Device& device : devices_) {
    if (device.recent_busy > Seconds::zero()) {
      voxels_per_second += device.recent_voxels / device.recent_busy.count();
    }
  }
  double voxels = 0;
  for (const Job* job : jobs_) {
    const JobPlan& plan = *job->plan;
    const int64_t passes = job->pass == Pass::kFirst ? 2 : 1;
    const int64_t tiles_left = passes * plan.tiles() - job->next + std::ssize(job->running_);
    const int64_t all =
        plan.stacks() * plan.stack_frames() * plan.parts() * plan.grid.tile_voxels();
    voxels += static_cast<double>(all) * tiles_left / plan.tiles();
  }
  return Seconds(voxels_per_second > 0 ? voxels / voxels_per_second : 0);
}

Engine::Stats Engine::stats() const {
  std::unique_lock lock(mutex_);
  Stats stats{std::ssize(jobs_), queue_.tiles()};
  for (const Device& device : devices_) {
    const Seconds current = device.running > 0 ? clock_() - device.changed : Seconds::zero();
    stats.devices.push_back({.busy = device.busy + current});
  }
  const Runtime* runtime = runtime_;
  lock.unlock();
  for (int i = 0; i < std::ssize(stats.devices); ++i) {
    stats.devices[i].name = runtime->device_name(i);
    stats.devices[i].memory_bytes = runtime->device_memory_bytes(i);
  }
  return stats;
}

}  // namespace stillvox
