// The CPU twin. Threads share out chunks whose bounds depend on the extent alone, so their number
// does not change the result.
#include <algorithm>
#include <cstdint>

#include "kernels/common/cpu_scalar.h"
#include "server/models/residual_unet/kernels/voxel_steps.h"
#include "server/models/residual_unet/kernels/work.h"

namespace stillvox::kernels::tile {
namespace {

template <typename Visit>
STILLVOX_CPU_CLONES Sums VisitChunk(const Work& work, int64_t chunk, const Visit& visit) {
  const int index = static_cast<int>(chunk / work.chunk_count);
  const int begin = static_cast<int>(chunk % work.chunk_count) * kChunk;
  const int end = std::min(begin + kChunk, work.quad_count);
  const TileState state = work.states[index];
  Sums sums;
  for (int quad = begin; quad < end; ++quad) sums.Add(visit(index, state, quad));
  return sums;
}

// Calls visit(tile's index, its state, quad) for every quad, and keeps each chunk's sums.
template <typename Visit>
void ForEachQuad(const Work& work, const Visit& visit) {
  const int64_t chunks = int64_t{work.tiles} * work.chunk_count;
#pragma omp parallel for schedule(dynamic) if (chunks > 1)
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    work.chunk_sums[chunk] = VisitChunk(work, chunk, visit);
  }
}

template <typename Pass>
void Reduce(const Work& work, const Pass& pass) {
  ForEachQuad(work, [&](int index, const TileState& state, int quad) {
    return pass.Visit(work, index, state, quad);
  });
  const Sums* next = work.chunk_sums;
  for (int index = 0; index < work.tiles; ++index) {
    Sums sums;
    for (int chunk = 0; chunk < work.chunk_count; ++chunk) sums.Add(*next++);
    pass.Conclude(index, sums, work.states[index]);
  }
}

}  // namespace

void PrepareOnCpu(const Work& work, const PreparedTiles& prepared) {
  Reduce(work, LoadPass{});
  if (work.weights != nullptr) EstimateOnCpu(work);
  Reduce(work, SigmaPass{prepared});
  auto* features = static_cast<QuadFeatures*>(prepared.features);
  ForEachQuad(work, [&](int index, const TileState& state, int quad) {
    features[work.QuadIndex(index, quad)] = FeaturesOf(work, index, state, quad);
    return Sums{};
  });
}

void FinishOnCpu(const Work& work, const void* noise) {
  ForEachQuad(work, [&](int index, const TileState& state, int quad) {
    FinishQuad(work, index, state.tile, quad,
               [&](int64_t at) { return static_cast<const Quad*>(noise)[at]; });
    return Sums{};
  });
}

}  // namespace stillvox::kernels::tile
