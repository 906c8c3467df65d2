#include "server/models/tiles/tile_group.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <tuple>

namespace stillvox {
namespace {

using kernels::CeilDiv;

// How many of a tile's bricks are live.
enum class Live { kAll, kSome, kNone };

Live LiveBricks(const TileTask& task) {
  const int64_t dead = std::ranges::count(task.bricks, 0);
  return dead == 0 ? Live::kAll : dead < std::ssize(task.bricks) ? Live::kSome : Live::kNone;
}

auto GroupKey(const TileTask* task) {
  return std::tuple(task->extent.z, task->extent.y, task->extent.x, task->parts, LiveBricks(*task));
}

Extent InBricks(const Extent& extent) {
  return {CeilDiv(extent.x, kBrick), CeilDiv(extent.y, kBrick), CeilDiv(extent.z, kBrick)};
}

Extent Padded(const Extent& extent, int64_t multiple) {
  const auto pad = [&](int64_t length) { return CeilDiv(length, multiple) * multiple; };
  return {pad(extent.x), pad(extent.y), pad(extent.z)};
}

kernels::TileExtent ForKernels(const Extent& extent) {
  return {static_cast<int>(extent.x), static_cast<int>(extent.y), static_cast<int>(extent.z)};
}

std::vector<uint8_t> GatherBricks(std::span<TileTask* const> tasks, const Extent& padded) {
  const Extent from = InBricks(tasks[0]->extent);
  const Extent to = InBricks(padded);
  std::vector<uint8_t> bricks(tasks.size() * to.voxels());
  for (int64_t i = 0; const TileTask* task : tasks) {
    TORCH_CHECK(std::ssize(task->bricks) == from.voxels(), "a tile of ", from.voxels(),
                " bricks has a mask of ", task->bricks.size());
    for (int64_t row = 0; row < from.z * from.y; ++row) {
      std::copy_n(&task->bricks[row * from.x], from.x,
                  &bricks[((i * to.z + row / from.y) * to.y + row % from.y) * to.x]);
    }
    ++i;
  }
  return bricks;
}

}  // namespace

std::vector<TileGroup> GroupTiles(std::span<TileTask> tasks, const TileRule& tiling,
                                  int most_tiles) {
  std::vector<TileTask*> order;
  order.reserve(tasks.size());
  for (TileTask& task : tasks) order.push_back(&task);
  std::ranges::stable_sort(order, {}, GroupKey);

  std::vector<TileGroup> groups;
  for (auto next = order.begin(); next != order.end();) {
    const TileTask& first = **next;
    const Extent padded = Padded(first.extent, tiling.multiple);
    const size_t most = std::clamp<int64_t>(tiling.max_voxels / padded.voxels(), 1, most_tiles);
    const Live live = LiveBricks(first);
    TileGroup& group = groups.emplace_back(TileGroup{.extent = ForKernels(first.extent),
                                                     .padded = ForKernels(padded),
                                                     .is_masked_out = live == Live::kNone});
    const auto key = GroupKey(&first);
    while (next != order.end() && group.tasks.size() < most && GroupKey(*next) == key)
      group.tasks.push_back(*next++);
    if (live != Live::kAll) group.bricks = GatherBricks(group.tasks, padded);
  }
  return groups;
}

}  // namespace stillvox
