// How a resident block reads its pieces of a tensor twice: forwards to sum, then backwards to
// write. Vectors arrive in a ring in shared memory. What the ring holds at the turn is not read
// again, and what came just before that is still in L2. A thread reads only the slots that it has
// filled, so the ring needs no barrier.
#ifndef STILLVOX_KERNELS_GROUP_NORM_RING_CUH_
#define STILLVOX_KERNELS_GROUP_NORM_RING_CUH_

#include "kernels/group_norm/packed.cuh"

namespace stillvox::kernels::group_norm {

inline gpu::Grid GridOf(const RingPlan& plan) {
  return {static_cast<unsigned>(plan.pieces.count), kGroupThreads, plan.shared_bytes};
}

template <typename F, int kInputs>
class Ring {
 public:
  using Vectors = uint4[kInputs];

  // Starts the first loads. `second` is the input after x, if there are two.
  __device__ Ring(const GroupNormProblem& problem, const RingPlan& plan, const void* second)
      : problem_(problem),
        plan_(plan),
        second_(second),
        turns_(CeilDiv<unsigned>(plan.pieces.count - blockIdx.x, gridDim.x)),
        unread_(turns_ * plan.pieces.steps),
        slots_(reinterpret_cast<uint4*>(gpu::DynamicShared() + plan.sums_bytes) + threadIdx.x) {
    Seek(0, 0);
#pragma unroll 1
    for (int slot = 0; slot < kAhead; ++slot) LoadNext(slot);
  }

  // How many pieces the block has.
  __device__ int turns() const { return turns_; }

  __device__ Piece PieceOf(int turn) const {
    return plan_.pieces.At(blockIdx.x + turn * gridDim.x);
  }

  // The lane's next vectors. Every thread calls it for each of the tiling's steps in each turn, and
  // gets nothing of use past the lane's own steps.
  __device__ void Forwards(Vectors& vectors) {
    Take(vectors);
    LoadNext(slot_ + kAhead - (slot_ + kAhead < plan_.slots ? 0 : plan_.slots));
    slot_ = slot_ + 1 == plan_.slots ? 0 : slot_ + 1;
  }

  // After the last call of Forwards.
  __device__ void TurnRound() {
    unread_ = turns_ * plan_.pieces.steps - plan_.slots;
    if (unread_ > 0) Seek((unread_ - 1) / plan_.pieces.steps, (unread_ - 1) % plan_.pieces.steps);
  }

  // The same vectors again, from the last to the first.
  __device__ void Backwards(Vectors& vectors) {
    slot_ = (slot_ == 0 ? plan_.slots : slot_) - 1;
    Take(vectors);
    if (unread_ > 0) {
      if (step_ < 0) Seek(turn_ - 1, plan_.pieces.steps - 1);
      Load(slot_, true);
      --step_;
      vector_ -= plan_.pieces.step_vectors;
    }
    gpu::CommitCopies();
  }

 private:
  static constexpr int kAhead = kLoadsInFlight / kInputs;

  __device__ void Seek(int turn, int step) {
    const Run run = plan_.pieces.RunOf(PieceOf(turn), F::kLast, threadIdx.x);
    turn_ = turn;
    step_ = step;
    live_steps_ = run.steps;
    vector_ = run.vector + step * plan_.pieces.step_vectors;
  }

  __device__ void Take(Vectors& vectors) const {
    gpu::WaitForCopies<kAhead - 1>();
#pragma unroll
    for (int i = 0; i < kInputs; ++i) vectors[i] = slots_[(slot_ * kInputs + i) * kGroupThreads];
  }

  // Unless `keep`, the lines are the first that L2 gives up.
  __device__ void Load(int slot, bool keep) {
    --unread_;
    if (step_ >= live_steps_) return;
    uint64_t normal, first;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(
                       gpu::SharedAddress(slots_ + (slot * kInputs + i) * kGroupThreads)),
                   "l"(static_cast<const uint4*>(i == 0 ? problem_.x : second_) + vector_),
                   "l"(keep ? normal : first)
                   : "memory");
    }
  }

  __device__ void LoadNext(int slot) {
    if (unread_ > 0) {
      if (step_ == plan_.pieces.steps) Seek(turn_ + 1, 0);
      Load(slot, unread_ > plan_.slots && unread_ <= plan_.slots + plan_.cached_steps);
      ++step_;
      vector_ += plan_.pieces.step_vectors;
    }
    gpu::CommitCopies();
  }

  const GroupNormProblem& problem_;
  const RingPlan& plan_;
  const void* second_;
  int turns_;
  // Steps that this direction has yet to load.
  int unread_;
  uint4* slots_;
  int slot_ = 0;
  // The next load.
  int turn_, step_, live_steps_;
  int64_t vector_;
};

}  // namespace stillvox::kernels::group_norm

#endif  // STILLVOX_KERNELS_GROUP_NORM_RING_CUH_
