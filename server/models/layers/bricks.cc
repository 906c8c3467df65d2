#include "server/models/layers/bricks.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

#include <array>

#include "server/volume/extent.h"

namespace stillvox {

at::Tensor UploadBricks(std::span<const uint8_t> bricks, const at::Tensor& volumes) {
  if (bricks.empty()) return {};
  const auto count = [&](int axis) { return (volumes.size(axis) + kBrick - 1) / kBrick; };
  const std::array sizes = {volumes.size(0), count(2), count(3), count(4)};
  TORCH_CHECK(std::ssize(bricks) == c10::multiply_integers(sizes), "there are ", bricks.size(),
              " bricks; the batch has ", at::IntArrayRef(sizes));
  // A copy from pageable memory has read its source by the time that it returns.
  return at::from_blob(const_cast<uint8_t*>(bricks.data()), sizes, at::kByte)
      .ne(0)
      .to(volumes.device(), /*non_blocking=*/true);
}

at::Tensor VoxelMask(const at::Tensor& bricks, int64_t level, at::IntArrayRef extent) {
  if (!bricks.defined()) return {};
  const int64_t side = kBrick >> level;
  if (side == 0) {
    const int64_t span = (int64_t{1} << level) / kBrick;
    return bricks.view({-1, extent[0], span, extent[1], span, extent[2], span}).any({2, 4, 6});
  }
  const at::IntArrayRef size = bricks.sizes();
  return bricks.view({size[0], size[1], 1, size[2], 1, size[3], 1})
      .expand({-1, -1, side, -1, side, -1, side})
      .reshape({size[0], size[1] * side, size[2] * side, size[3] * side})
      .narrow(1, 0, extent[0])
      .narrow(2, 0, extent[1])
      .narrow(3, 0, extent[2])
      .contiguous();
}

}  // namespace stillvox
