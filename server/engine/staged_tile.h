// A tile's way from its job's memory to a device, and its result's way back.
#ifndef STILLVOX_SERVER_ENGINE_STAGED_TILE_H_
#define STILLVOX_SERVER_ENGINE_STAGED_TILE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/volume/queue.h"
#include "server/engine/backend.h"
#include "server/engine/job_data.h"
#include "server/schedule/tile_queue.h"
#include "server/volume/bricks.h"

namespace stillvox {

// The staging memory that any batch within the limits fits in, and any seam of its tiles.
int64_t StagingBytes(const BatchLimits& limits);

// Waits for the queue. UNAVAILABLE means that its device is lost.
absl::Status WaitFor(kernels::volume::Queue& queue);

// A box of a job's inputs in staging memory, as they were sent, with room for one channel of an
// output in every frame.
struct StagedInput {
  kernels::volume::Voxels image;
  // Null if the job has none.
  const uint8_t* mask = nullptr;
  std::byte* scratch = nullptr;
};

// Like the function below, this only queues work: the job and `staging` are in use until the queue
// has been waited for.
class StagedTile {
 public:
  // Cuts the tile into the front of `staging`, and removes from `staging` what it has used.
  StagedTile(const JobData& data, int64_t index, Pass pass, NoiseModel noise_model,
             kernels::volume::Queue& queue, std::span<std::byte>& staging);

  // One for each part, or one for both if the model takes complex values. None if no voxel of the
  // mask lies in the tile.
  std::span<const TileTask> tasks() const { return tasks_; }

  // Given the tasks of the main pass that have run, finishes the tile's core and stores its share
  // of each seam.
  void Store(std::span<const TileTask> done) const;

 private:
  // Gives a task its arrays, and queues the steps that fill them.
  void CutImage(TileTask& task, std::span<std::byte>& staging) const;
  void CutSigma(TileTask& task, std::span<std::byte>& staging) const;
  void CutMask();

  const JobData& data_;
  kernels::volume::Queue& queue_;
  const int64_t index_;
  const JobTile tile_;
  // What the model is given.
  LiveBricks live_;
  StagedInput input_;
  std::vector<TileTask> tasks_;
};

// Finishes the seams of which the tile is the last. It and all tiles before it have been stored.
void BlendSeamsBelow(const JobData& data, int64_t index, kernels::volume::Queue& queue,
                     std::span<std::byte> staging);

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_STAGED_TILE_H_
