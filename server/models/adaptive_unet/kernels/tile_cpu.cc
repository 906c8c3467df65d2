// The CPU twin. Threads share out chunks whose bounds depend on the extent alone, so their number
// does not change the result.
#include <algorithm>
#include <cstdint>

#include "kernels/common/cpu_scalar.h"
#include "server/models/adaptive_unet/kernels/stages.h"
#include "server/models/adaptive_unet/kernels/work.h"

namespace stillvox::kernels::adaptive {
namespace {

template <typename Pass>
STILLVOX_CPU_CLONES void VisitRange(const Work& work, const Pass& pass, int tile, int begin,
                                    int end) {
  const TileState state = work.states[tile];
  for (int item = begin; item < end; ++item) pass.Visit(work, tile, state, item);
}

template <typename Total, typename Pass>
STILLVOX_CPU_CLONES void SumRange(const Work& work, const Pass& pass, int tile, int begin, int end,
                                  Total* total) {
  const TileState state = work.states[tile];
  Total sums;
  for (int item = begin; item < end; ++item) sums.Add(pass.Visit(work, tile, state, item));
  *total = sums;
}

struct Cpu {
  // Calls visit(chunk's number in the batch, tile, first item, end) for every chunk.
  template <typename Visit>
  void ForEachChunk(int items, int chunk, const Visit& visit) const {
    const int per_tile = CeilDiv(items, chunk);
    const int64_t chunks = int64_t{work.tiles} * per_tile;
#pragma omp parallel for schedule(dynamic) if (chunks > 1)
    for (int64_t index = 0; index < chunks; ++index) {
      const int begin = static_cast<int>(index % per_tile) * chunk;
      visit(index, static_cast<int>(index / per_tile), begin, std::min(begin + chunk, items));
    }
  }

  template <typename Pass>
  void ForEach(int items, const Pass& pass) const {
    ForEachChunk(items, 2048, [&](int64_t /*index*/, int tile, int begin, int end) {
      VisitRange(work, pass, tile, begin, end);
    });
  }

  template <typename Pass>
  void Reduce(int items, int chunk, const Pass& pass) const {
    using Total = decltype(pass.Visit(work, 0, {}, 0));
    auto* totals = reinterpret_cast<Total*>(work.chunk_sums);
    ForEachChunk(items, chunk, [&](int64_t index, int tile, int begin, int end) {
      SumRange(work, pass, tile, begin, end, totals + index);
    });
    for (int tile = 0; tile < work.tiles; ++tile) {
      Total sums;
      for (int i = 0; i < CeilDiv(items, chunk); ++i) sums.Add(*totals++);
      pass.Conclude(work, tile, sums, work.states[tile]);
    }
  }

  const Work& work;
};

}  // namespace

void RunOnCpu(Stage stage, const Work& work, std::span<const TileState> states) {
  std::ranges::copy(states, work.states);
  RunStage<float>(stage, work, Cpu{work});
}

}  // namespace stillvox::kernels::adaptive
