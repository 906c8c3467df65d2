#include <utility>

#include "kernels/common/cpu_scalar.h"
#include "kernels/volume/host_copy.h"
#include "kernels/volume/queue.h"
#include "kernels/volume/steps.h"

namespace stillvox::kernels::volume {
namespace {

// `task` is a copy, so that the compiler knows that no store changes it.
template <typename Task>
bool ForEachVoxel(const Task task) {
  const auto [origin, extent] = task.box;
  int not_finite = 0;
  for (int64_t z = 0; z < extent.z; ++z) {
    for (int64_t y = 0; y < extent.y; ++y) {
      const int64_t row = (z * extent.y + y) * extent.x;
      for (int64_t x = 0; x < extent.x; ++x) {
        not_finite |= !Step(task, {origin.x + x, origin.y + y, origin.z + z}, row + x);
      }
    }
  }
  return not_finite == 0;
}

STILLVOX_CPU_CLONES void RunCut(const Cut& cut) { ForEachVoxel(cut); }

STILLVOX_CPU_CLONES bool RunFinish(const Finish& finish) {
  // The usual case is spelt out in constants, which gives it a loop without the others' branches.
  Finish usual = finish;
  usual.kind = OutputKind::kDenoised;
  usual.type = usual.input.type = VoxelType::kFloat32;
  usual.tiles = {1, 1, 1};
  usual.mask = nullptr;
  usual.strength = 1;
  return usual == finish ? ForEachVoxel(usual) : ForEachVoxel(finish);
}

class CpuQueue final : public Queue {
 public:
  void Copy(void* to, const Box& to_box, const void* from, const Box& from_box,
            int64_t voxel_bytes) override {
    CopyOnHost(to, to_box, from, from_box, voxel_bytes);
  }

  void Run(const Cut& cut) override { RunCut(cut); }
  void Run(const Exclude& exclude) override { ForEachVoxel(exclude); }
  void Run(const Scale& scale) override { ForEachVoxel(scale); }
  void Run(const Finish& finish) override { finite_ &= RunFinish(finish); }

  void FillHoles(const Extent& extent, float* values, float* scratch) override {
    ForEachFillLayer(extent, values, scratch, ForEachVoxel<FillLayer>);
  }

  Outcome Wait() override { return {.finite = std::exchange(finite_, true)}; }

  std::shared_ptr<void> PageLock(std::span<std::byte> /*memory*/) override { return nullptr; }

 private:
  bool finite_ = true;
};

}  // namespace

std::unique_ptr<Queue> NewCpuQueue() { return std::make_unique<CpuQueue>(); }

}  // namespace stillvox::kernels::volume
