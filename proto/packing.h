// The arrays of a packed job, which hold only the voxels that its mask marks.
#ifndef STILLVOX_PROTO_PACKING_H_
#define STILLVOX_PROTO_PACKING_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace stillvox {

// As INPUT_MASK in denoise.proto.
struct MaskRun {
  uint32_t start = 0;
  // The voxels in this run and all before it.
  uint32_t total = 0;
};

// Empty if the mask marks nothing, has more than `most` runs, or is too long for a MaskRun.
std::vector<MaskRun> FindMaskRuns(std::span<const uint8_t> mask, size_t most);

// Maps between an array of any number of volumes and its packed form. Positions count voxels
// through all volumes. It is a view of the runs.
class Packing {
 public:
  // Is given the first voxel of a stretch in the whole array, and its length. A stretch lies
  // within one volume.
  using Visitor = absl::FunctionRef<void(int64_t, int64_t)>;

  Packing(std::span<const MaskRun> runs, int64_t volume_voxels)
      : runs_(runs), volume_voxels_(volume_voxels) {}

  // Nothing else may be called for runs that fail this.
  absl::Status Check() const;

  // How many voxels before `voxel` are marked.
  int64_t MarkedBefore(int64_t voxel) const;
  // Where the share of a packed voxel starts in the whole array. The shares cover it: each has the
  // unmarked voxels that follow it in its volume, and a volume's first also those before it.
  int64_t ShareStart(int64_t packed) const;
  // Goes in order through the shares of `count` packed voxels.
  void Walk(int64_t first, int64_t count, Visitor marked, Visitor unmarked) const;

  // Fills `to` with the packed voxels of `array` from `first` on.
  void Pack(std::span<const std::byte> array, int64_t voxel_bytes, int64_t first,
            std::span<std::byte> to) const;
  // Where `count` packed voxels must lie for Unpack: at the end of their shares of `array`.
  std::span<std::byte> Landing(std::span<std::byte> array, int64_t voxel_bytes, int64_t first,
                               int64_t count) const;
  // Moves them to their places, and has `fill` write each stretch between them.
  void Unpack(std::span<std::byte> array, int64_t voxel_bytes, int64_t first, int64_t count,
              Visitor fill) const;

 private:
  int64_t TotalBefore(int64_t run) const { return run == 0 ? 0 : runs_[run - 1].total; }
  // The run that has a volume's packed voxel.
  int64_t RunOf(int64_t packed) const;

  std::span<const MaskRun> runs_;
  int64_t volume_voxels_;
};

}  // namespace stillvox

#endif  // STILLVOX_PROTO_PACKING_H_
