#ifndef STILLVOX_SERVER_ENGINE_DOWNLOAD_H_
#define STILLVOX_SERVER_ENGINE_DOWNLOAD_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "proto/checksum.h"
#include "server/engine/job_data.h"

namespace stillvox {

inline constexpr int64_t kMaxOutputChunkBytes = 1 << 20;

struct OutputChunk {
  int output = 0;
  std::unique_ptr<std::byte[]> data;
  int64_t size = 0;
};

// Hands out a job's finished voxels, a chunk at a time. A chunk is a copy, so that a connection
// which never drains cannot keep the job's memory. One thread at a time.
class Download {
 public:
  explicit Download(const JobData& data);

  // Whether the first `tiles` tiles give a voxel that has not been sent.
  bool HasChunk(int64_t tiles) const { return Laggard(tiles) >= 0; }
  // Only if HasChunk(tiles).
  OutputChunk NextChunk(int64_t tiles);

  // These three are for when everything has been sent.
  std::vector<uint64_t> checksums() const;
  double MeanSigma() const;
  // For a job whose tiles each chose their own: Gaussian if any did.
  NoiseModel ChosenNoiseModel() const;

 private:
  struct Cursor {
    // Counted through all volumes.
    int64_t voxel = 0;
    Checksum checksum;
  };

  // Of the outputs that have voxels to send, the one that has sent the fewest; -1 if there is none.
  int Laggard(int64_t tiles) const;
  int64_t VoxelsFinishedBy(int64_t tiles, const Output& output) const;

  const JobData& data_;
  const JobPlan& plan_;
  std::vector<Cursor> cursors_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_DOWNLOAD_H_
