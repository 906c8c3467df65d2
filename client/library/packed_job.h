#ifndef STILLVOX_CLIENT_LIBRARY_PACKED_JOB_H_
#define STILLVOX_CLIENT_LIBRARY_PACKED_JOB_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "client/library/transfer.h"
#include "proto/packing.h"
#include "stillvox/job.h"

namespace stillvox::client {

// The client's side of a packed job. It sends only the voxels that the mask marks, and makes the
// outputs' others itself, with the bits that the server would give them. Offsets and sizes are in
// bytes of the packed arrays. Thread-safe for different chunks.
class PackedJob {
 public:
  // Null unless the job has a mask of long runs, and only outputs that can be made here.
  static std::unique_ptr<PackedJob> For(const Job& job);

  PackedJob(const ArrayView& image, std::vector<MaskRun> runs);

  std::span<const MaskRun> runs() const { return runs_; }
  // Of the image, or of an output.
  size_t PackedBytes(VoxelType type) const;
  size_t image_bytes() const { return PackedBytes(image_.type); }
  bool CanMake(const Output& output) const;

  void PackImage(size_t offset, std::span<std::byte> to) const;
  // Where a chunk must be written before Unpack is called for it.
  std::span<std::byte> Landing(const JobArrays::Output& output, size_t offset, size_t size) const;
  void Unpack(const JobArrays::Output& output, size_t offset, size_t size, bool is_first_output);

  // Those outside the mask, once the first output is whole.
  uint64_t non_finite_voxels() const { return non_finite_voxels_; }

 private:
  const ArrayView image_;
  const std::vector<MaskRun> runs_;
  const Packing packing_;
  std::atomic<uint64_t> non_finite_voxels_ = 0;
};

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_LIBRARY_PACKED_JOB_H_
