// The cp.async pipeline through which a persistent block reads its work tiles twice: forwards to
// reduce, then backwards to write. What the stages hold at the reversal is not loaded again, and
// what came just before that is still in L2. A thread reads only what it has copied itself, so the
// pipeline needs no barrier.
#ifndef STILLVOX_KERNELS_GROUP_NORM_SM80_PIPELINE_CUH_
#define STILLVOX_KERNELS_GROUP_NORM_SM80_PIPELINE_CUH_

#include "kernels/common/warp.cuh"
#include "kernels/group_norm/sm80_vector_math.cuh"
#include "kernels/ptx/cp_async.cuh"
#include "kernels/ptx/ld_st.cuh"

namespace stillvox::kernels::group_norm {

inline gpu::Grid GridOf(const PipelinePlan& plan) {
  return {static_cast<unsigned>(plan.scheduler.count), kGroupThreads, plan.shared_bytes};
}

template <typename Traits, int kInputs>
class Pipeline {
 public:
  using Vectors = uint4[kInputs];

  // Starts the first loads. `second` is the input after x, if there are two.
  __device__ Pipeline(const GroupNormProblem& problem, const PipelinePlan& plan, const void* second)
      : problem_(problem),
        plan_(plan),
        second_(second),
        waves_(CeilDiv<unsigned>(plan.scheduler.count - blockIdx.x, gridDim.x)),
        unread_(waves_ * plan.scheduler.steps),
        stages_(reinterpret_cast<uint4*>(gpu::DynamicShared() + plan.sums_bytes) + threadIdx.x) {
    Seek(0, 0);
#pragma unroll 1
    for (int stage = 0; stage < kAhead; ++stage) LoadNext(stage);
  }

  // How many work tiles the block has.
  __device__ int waves() const { return waves_; }

  __device__ WorkTile WorkTileOf(int wave) const {
    return plan_.scheduler.At(blockIdx.x + wave * gridDim.x);
  }

  // The thread's next vectors. Every thread calls this for each of the tiling's steps in each wave,
  // and gets nothing of use past its own steps.
  __device__ void ReadForward(Vectors& vectors) {
    Take(vectors);
    LoadNext(stage_ + kAhead - (stage_ + kAhead < plan_.stages ? 0 : plan_.stages));
    stage_ = stage_ + 1 == plan_.stages ? 0 : stage_ + 1;
  }

  // After the last call of ReadForward.
  __device__ void Reverse() {
    unread_ = waves_ * plan_.scheduler.steps - plan_.stages;
    if (unread_ > 0)
      Seek((unread_ - 1) / plan_.scheduler.steps, (unread_ - 1) % plan_.scheduler.steps);
  }

  // The same vectors again, from the last to the first.
  __device__ void ReadBackward(Vectors& vectors) {
    stage_ = (stage_ == 0 ? plan_.stages : stage_) - 1;
    Take(vectors);
    if (unread_ > 0) {
      if (step_ < 0) Seek(wave_ - 1, plan_.scheduler.steps - 1);
      Load(stage_, true);
      --step_;
      vector_ -= plan_.scheduler.step_vectors;
    }
    ptx::cp_async_commit_group();
  }

 private:
  static constexpr int kAhead = kLoadsInFlight / kInputs;

  __device__ void Seek(int wave, int step) {
    const ThreadVectors slice =
        plan_.scheduler.VectorsOf(WorkTileOf(wave), Traits::kChannelsLast, threadIdx.x);
    wave_ = wave;
    step_ = step;
    live_steps_ = slice.steps;
    vector_ = slice.vector + step * plan_.scheduler.step_vectors;
  }

  __device__ void Take(Vectors& vectors) const {
    ptx::cp_async_wait_group<kAhead - 1>();
#pragma unroll
    for (int i = 0; i < kInputs; ++i) vectors[i] = stages_[(stage_ * kInputs + i) * kGroupThreads];
  }

  // Unless `keep`, L2 evicts these lines first.
  __device__ void Load(int stage, bool keep) {
    --unread_;
    if (step_ >= live_steps_) return;
    const uint64_t normal = ptx::createpolicy_l2_evict_normal();
    const uint64_t first = ptx::createpolicy_l2_evict_first();
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      ptx::cp_async_cg_16_l2_cache_hint(
          ptx::cvta_to_shared(stages_ + (stage * kInputs + i) * kGroupThreads),
          static_cast<const uint4*>(i == 0 ? problem_.x : second_) + vector_,
          keep ? normal : first);
    }
  }

  __device__ void LoadNext(int stage) {
    if (unread_ > 0) {
      if (step_ == plan_.scheduler.steps) Seek(wave_ + 1, 0);
      Load(stage, unread_ > plan_.stages && unread_ <= plan_.stages + plan_.cached_steps);
      ++step_;
      vector_ += plan_.scheduler.step_vectors;
    }
    ptx::cp_async_commit_group();
  }

  const GroupNormProblem& problem_;
  const PipelinePlan& plan_;
  const void* second_;
  int waves_;
  // Steps that this direction has yet to load.
  int unread_;
  uint4* stages_;
  int stage_ = 0;
  // The next load.
  int wave_, step_, live_steps_;
  int64_t vector_;
};

}  // namespace stillvox::kernels::group_norm

#endif  // STILLVOX_KERNELS_GROUP_NORM_SM80_PIPELINE_CUH_
