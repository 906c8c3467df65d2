#ifndef STILLVOX_SERVER_ENGINE_ENGINE_H_
#define STILLVOX_SERVER_ENGINE_ENGINE_H_

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "server/engine/backend.h"
#include "server/engine/job_data.h"
#include "server/engine/observer.h"
#include "server/schedule/tile_queue.h"
#include "server/schedule/time.h"

namespace stillvox {

// The largest tile that a model may ask for, counted through its frames and channels. It fixes each
// worker's staging memory.
inline constexpr int64_t kMaxTileVoxels = 8 << 20;

struct JobProgress {
  absl::Status status;
  // The tiles before this one are final.
  int64_t tiles_done = 0;
  // Whether any tile is queued or running.
  bool busy = false;
  Seconds queue{};
  Seconds compute{};
};

// A job as the engine runs it. Its private state belongs to the engine's lock.
class Job : public std::enable_shared_from_this<Job>, private TileQueue::Entry {
 public:
  // `on_progress` is called from any thread and must not block.
  Job(JobPlan job_plan, std::unique_ptr<JobMemory::Lease> memory,
      std::shared_ptr<const Model> weights, std::function<void()> on_progress);

  JobData& data() { return data_; }

 private:
  friend class Engine;

  bool is_with_a_worker() const { return !running_.empty() || !blending_.empty() || concluding_; }

  JobData data_;
  const std::shared_ptr<const Model> weights_;
  const std::function<void()> on_progress_;
  absl::Status status_;
  int64_t offered_ = 0;
  std::set<int64_t> running_;
  // The seams below the tiles up to this one are blended, or are with a worker. Each such worker
  // has the first of its tiles in `blending_`.
  int64_t claimed_ = 0;
  std::set<int64_t> blending_;
  // A worker is between the job's two passes.
  bool concluding_ = false;
  NoiseChoice noise_;
  // Tiles have run with another choice, and start again once none is running.
  bool stale_ = false;
  std::optional<Time> first_ready_, first_started_, last_ended_;
};

// Runs the tiles of all jobs, from one queue, on the workers of all devices. Thread-safe.
class Engine {
 public:
  // Zero leaves a value to the engine, which chooses by the kind of device.
  struct Options {
    int workers_per_device = 0;
    BatchLimits batch;
    Seconds watchdog_timeout{};
  };

  struct DeviceStats {
    std::string name;
    // The time in which at least one batch ran.
    Seconds busy{};
    int64_t memory_bytes = 0;
  };

  struct Stats {
    int64_t jobs = 0;
    int64_t queued_tiles = 0;
    std::vector<DeviceStats> devices;
  };

  using Chore = std::function<absl::Status(Backend& backend, int device)>;

  Engine(const Options& options, Clock clock, Observer& observer);
  // Waits for the running batches.
  ~Engine();

  // Starts the workers, once. `runtime` outlives the engine.
  absl::Status Start(Runtime& runtime);

  // Has each worker run `chore` between two batches, and waits. One caller at a time.
  absl::Status OnEachWorker(const Chore& chore);

  // Every job that is added must be removed; none of its tiles starts after that.
  void Add(Job& job);
  void Remove(Job& job);

  // Queues the job's first `tiles` tiles. None counts as done until `noise` is settled, and all
  // start again if its model changes.
  void Offer(Job& job, int64_t tiles, const NoiseChoice& noise);
  JobProgress Progress(const Job& job) const;

  // Looks for a batch that has run too long. Once this is an error, the engine computes no more.
  absl::Status CheckHealth();

  // The time that the admitted jobs still need, at the recent pace.
  Seconds Backlog() const;
  Stats stats() const;

 private:
  struct Device {
    BatchLimits batch;
    Seconds watchdog_timeout{};
    int running = 0;
    Time changed;
    Seconds busy{};
    // Decaying sums, whose ratio is the recent pace.
    double recent_voxels = 0;
    Seconds recent_busy{};
  };

  struct Worker {
    int device = 0;
    std::unique_ptr<Backend> backend;
    // When the backend will be taken for hung.
    std::optional<Time> deadline;
    bool has_chore = false;
    std::thread thread;
  };

  struct Work {
    std::shared_ptr<Job> job;
    int64_t tile = 0;
    Pass pass = Pass::kMain;
    NoiseModel noise_model = NoiseModel::kUnspecified;
    absl::Status status;
  };

  // These take the lock when they need it.
  void Loop(Worker& worker);
  void Compute(Worker& worker, std::span<Work> batch);
  absl::Status RunBatch(Worker& worker, std::span<Work> batch, BatchReport& report);
  void Complete(Worker& worker, std::vector<Work> batch);

  // These need it held.
  void RunChore(Worker& worker, std::unique_lock<std::mutex>& lock);
  std::vector<Work> TakeBatch(const Worker& worker);
  void BlendSeams(Worker& worker, Job& job, std::unique_lock<std::mutex>& lock);
  void ConcludeFirstPass(Worker& worker, Job& job, std::unique_lock<std::mutex>& lock);
  // Runs `step` for the job without the lock, under the watchdog, and waits for the worker's queue.
  void RunStep(Worker& worker, Job& job, std::unique_lock<std::mutex>& lock,
               const std::function<absl::Status()>& step);
  void Requeue(Job& job);
  void CountBusy(Device& device, int change);
  void Break(const absl::Status& cause);

  const Options options_;
  const Clock clock_;
  Observer& observer_;

  mutable std::mutex mutex_;
  std::condition_variable work_or_stop_;
  std::condition_variable chore_done_;
  Runtime* runtime_ = nullptr;
  std::vector<Device> devices_;
  std::vector<std::unique_ptr<Worker>> workers_;
  TileQueue queue_;
  std::set<Job*> jobs_;
  Chore chore_;
  absl::Status chore_status_;
  absl::Status health_;
  bool stopping_ = false;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_ENGINE_H_
