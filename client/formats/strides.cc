#include "client/formats/strides.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <span>

#include "client/library/buffer_pool.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

struct Loop {
  int64_t count;
  int64_t from;  // Steps in bytes.
  int64_t to;
};

// The first loop is the innermost.
template <size_t kBytes>
void Copy(std::span<const Loop> loops, const std::byte* from, std::byte* to) {
  const Loop loop = loops.back();
  for (int64_t i = 0; i < loop.count; ++i) {
    if (loops.size() == 1) {
      std::memcpy(to + i * loop.to, from + i * loop.from, kBytes);
    } else {
      Copy<kBytes>(loops.first(loops.size() - 1), from + i * loop.from, to + i * loop.to);
    }
  }
}

}  // namespace

absl::StatusOr<std::shared_ptr<std::byte>> Reorder(const ArrayView& voxels,
                                                   std::vector<StridedAxis> axes, Order wanted) {
  std::erase_if(axes, [](const StridedAxis& axis) { return axis.extent == 1; });
  if (std::ranges::equal(axes, axes, {}, &StridedAxis::in_file, &StridedAxis::in_memory)) {
    return nullptr;
  }
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> copy, AllocatePages(voxels.bytes.size()));
  const auto size = static_cast<int64_t>(SizeOf(voxels.type));
  const std::byte* from = voxels.bytes.data();
  std::byte* to = copy.get();
  std::vector<Loop> loops;
  for (const StridedAxis& axis : axes) {
    Loop& loop = loops.emplace_back(Loop{axis.extent, axis.in_file * size, axis.in_memory * size});
    if (wanted == Order::kFile) std::swap(loop.from, loop.to);
    from -= std::min<int64_t>(loop.from, 0) * (loop.count - 1);
    to -= std::min<int64_t>(loop.to, 0) * (loop.count - 1);
  }
  // With each side's fastest axis in the two inner loops, a cache line is fetched only once.
  std::ranges::sort(loops, {}, [](const Loop& loop) {
    return std::pair(std::min(std::abs(loop.from), std::abs(loop.to)), std::abs(loop.to));
  });
  (size == 2 ? Copy<2> : size == 4 ? Copy<4> : Copy<8>)(loops, from, to);
  return copy;
}

}  // namespace stillvox::client
