#ifndef STILLVOX_SERVER_ENGINE_UPLOAD_H_
#define STILLVOX_SERVER_ENGINE_UPLOAD_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "proto/checksum.h"
#include "proto/packing.h"
#include "server/engine/job_data.h"
#include "server/volume/foreground.h"

namespace stillvox {

// A checksum for each Input.
using Trailer = std::array<std::optional<uint64_t>, kInputCount>;

// Such as "sigma map".
std::string_view NameOf(Input input);

// Receives and checks a job's inputs, in order through Append or in numbered chunks through Put.
// Append and Verify take one thread at a time; the rest is thread-safe.
class Upload {
 public:
  // `chunk_bytes` is for Put, and a multiple of every voxel's size. Unless `runs` is empty, the
  // job is packed, takes only Put, and keeps its mask's runs there.
  Upload(JobData& data, int64_t chunk_bytes, std::span<MaskRun> runs);

  absl::Status Append(Input input, std::span<const std::byte> bytes);
  // Has `fill` write a chunk of `size` bytes into its place. Chunks may come in any order.
  absl::Status Put(Input input, uint64_t index, int64_t size,
                   absl::FunctionRef<absl::Status(std::span<std::byte>)> fill);

  // Fails if an input is not whole.
  absl::Status CheckComplete() const;
  // The same, and compares the checksums.
  absl::Status Verify(const Trailer& trailer) const;

  bool complete() const;
  // Whether the job is packed, and cannot place its image yet.
  bool awaits_runs() const { return packing_ && !has_runs_; }
  // How many tiles have all their inputs.
  int64_t ready_tiles() const;
  NoiseChoice noise() const;

 private:
  // As it is sent. A packed image counts as whole until the runs have arrived.
  int64_t BytesOf(Input input) const;
  absl::Status CheckAnnounced(Input input) const;
  absl::Status Claim(Input input, uint64_t index, int64_t size);
  // Where a chunk is written.
  std::span<std::byte> PlaceOf(Input input, int64_t first_byte, int64_t size) const;
  // For bytes that have just been written, while they are in the cache.
  absl::Status Inspect(Input input, int64_t first_byte, int64_t end_byte);
  void SurveyImage(const std::byte* voxels, int64_t count);
  // Spreads a chunk of a packed image out, and writes the mask of the same voxels.
  void Unpack(int64_t first_byte, std::span<const std::byte> chunk);
  // Everything before `end_byte` has been inspected. One thread at a time.
  void Extend(Input input, int64_t end_byte);
  void FindForeground(int64_t end_voxel);
  void MeasureScales(int64_t first_voxel, int64_t end_voxel);
  absl::Status CheckMap(Input input, int64_t first_voxel, int64_t end_voxel) const;

  JobData& data_;
  const int64_t chunk_bytes_;
  const std::span<MaskRun> runs_;
  std::optional<Packing> packing_;
  // All of them have arrived and are valid.
  std::atomic<bool> has_runs_ = false;
  std::atomic<bool> has_negative_ = false;
  // The bytes before the first that is missing.
  std::array<std::atomic<int64_t>, kInputCount> received_ = {};
  // For each chunk, whether a thread has begun to write it.
  std::array<std::vector<std::atomic<bool>>, kInputCount> claimed_;

  // Put holds it for the next two.
  std::mutex mutex_;
  std::array<std::vector<bool>, kInputCount> arrived_;
  std::optional<ForegroundFinder> foreground_;

  std::array<Checksum, kInputCount> checksums_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_UPLOAD_H_
