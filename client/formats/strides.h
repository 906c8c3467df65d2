// Moves voxels between a file's order of axes and the order in which they are denoised.
#ifndef STILLVOX_CLIENT_FORMATS_STRIDES_H_
#define STILLVOX_CLIENT_FORMATS_STRIDES_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "stillvox/array.h"

namespace stillvox::client {

// An axis, and how many voxels lie between its neighbours in each order. A negative stride runs
// from the axis's far end.
struct StridedAxis {
  int64_t extent = 1;
  int64_t in_file = 1;
  int64_t in_memory = 1;
};

enum class Order { kFile, kMemory };

// A copy of `voxels`, which are in the other order. Null if the two orders are the same.
absl::StatusOr<std::shared_ptr<std::byte>> Reorder(const ArrayView& voxels,
                                                   std::vector<StridedAxis> axes, Order wanted);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_FORMATS_STRIDES_H_
