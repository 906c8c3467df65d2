#ifndef STILLVOX_SERVER_ENGINE_UPLOAD_H_
#define STILLVOX_SERVER_ENGINE_UPLOAD_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "proto/checksum.h"
#include "server/engine/job_data.h"
#include "server/volume/foreground.h"

namespace stillvox {

// A checksum for each Input.
using Trailer = std::array<std::optional<uint64_t>, kInputCount>;

// Receives and checks a job's inputs. One thread at a time.
class Upload {
 public:
  explicit Upload(JobData& data);

  absl::Status Append(Input input, std::span<const std::byte> bytes);

  // Fails if an input is not whole.
  absl::Status CheckComplete() const;
  // The same, and compares the checksums.
  absl::Status Verify(const Trailer& trailer) const;

  bool complete() const;
  // How many tiles have all their inputs.
  int64_t ready_tiles() const;
  NoiseChoice noise() const { return data_.plan().ChooseNoise(image_); }

 private:
  void SurveyImage(int64_t first_voxel, int64_t end_voxel);
  void FindForeground(int64_t end_voxel);
  void MeasureScales(int64_t first_voxel, int64_t end_voxel);
  absl::Status CheckMap(Input input, int64_t first_voxel, int64_t end_voxel) const;

  JobData& data_;
  std::optional<ForegroundFinder> foreground_;
  ImageSoFar image_;
  std::array<int64_t, kInputCount> received_ = {};
  std::array<Checksum, kInputCount> checksums_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_UPLOAD_H_
