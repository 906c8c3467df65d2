#ifndef STILLVOX_SERVER_ENGINE_DOWNLOAD_H_
#define STILLVOX_SERVER_ENGINE_DOWNLOAD_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "proto/checksum.h"
#include "proto/packing.h"
#include "server/engine/job_data.h"

namespace stillvox {

inline constexpr int64_t kMaxOutputChunkBytes = 1 << 20;

struct OutputChunk {
  // As in StripeChunk.
  struct Stamp {
    uint64_t index = 0;
    uint64_t checksum = 0;
  };

  int output = 0;
  std::unique_ptr<std::byte[]> data;
  int64_t size = 0;
  // In a striped job.
  std::optional<Stamp> stamp;
};

// Hands out a job's finished voxels, a piece at a time. One thread at a time, except that Copy may
// run beside the rest, and for a striped job beside itself.
class Download {
 public:
  // Finished bytes of an output, as it is sent.
  struct Piece {
    int output = 0;
    int64_t offset = 0;
    int64_t size = 0;
  };

  // Unless `stripe_chunk_bytes` is 0, every piece but an output's last has that size. Unless `runs`
  // is empty, the outputs are packed; the runs are first read when a tile is done.
  Download(const JobData& data, int64_t stripe_chunk_bytes, std::span<const MaskRun> runs);

  // Whether the first `tiles` tiles give a piece that has not been handed out.
  bool HasPiece(int64_t tiles) const { return Laggard(tiles) >= 0; }
  // Only if HasPiece(tiles).
  Piece NextPiece(int64_t tiles);
  // In the job's memory. Not for a packed job.
  std::span<const std::byte> BytesOf(const Piece& piece) const;
  // A chunk is a copy, so that a connection which never drains cannot keep the job's memory.
  OutputChunk Copy(const Piece& piece);

  // These three are for when everything has been sent.
  std::vector<uint64_t> checksums() const;
  double MeanSigma() const;
  // For a job whose tiles each chose their own: Gaussian if any did.
  NoiseModel ChosenNoiseModel() const;

 private:
  struct Cursor {
    // Counted through all volumes, as they are sent.
    int64_t voxel = 0;
    Checksum checksum;
  };

  // Of the outputs that have voxels to send, the one that has sent the fewest; -1 if there is none.
  int Laggard(int64_t tiles) const;
  int64_t VoxelsFinishedBy(int64_t tiles, const Output& output) const;

  const JobData& data_;
  const JobPlan& plan_;
  const int64_t stripe_chunk_bytes_;
  std::optional<Packing> packing_;
  std::vector<Cursor> cursors_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_DOWNLOAD_H_
