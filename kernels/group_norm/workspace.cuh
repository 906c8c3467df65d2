// What a pass keeps in global memory between its reduction and its output.
#ifndef STILLVOX_KERNELS_GROUP_NORM_WORKSPACE_CUH_
#define STILLVOX_KERNELS_GROUP_NORM_WORKSPACE_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/group_norm/algebra.h"
#include "kernels/group_norm/tiling.h"

namespace stillvox::kernels::group_norm {

// Takes arrays one after another from a workspace. With no workspace it only measures.
class BumpAllocator {
 public:
  explicit BumpAllocator(void* workspace) : base_(reinterpret_cast<uintptr_t>(workspace)) {}

  template <typename T>
  T* Take(int64_t count) {
    const size_t start = bytes_;
    bytes_ += CeilDiv<size_t>(count * sizeof(T), 16) * 16;
    return reinterpret_cast<T*>(base_ + start);
  }

  size_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  size_t bytes_ = 0;
};

// In both workspaces every array is (items, channels), but `partials` adds an axis of chunks.
template <typename Real>
struct ForwardWorkspace : BumpAllocator {
  ForwardWorkspace(const GroupNormProblem& problem, const Tiling& sum, void* memory)
      : BumpAllocator(memory),
        partials(Take<Moments<Real>>(problem.items * problem.channels * sum.chunks)),
        maps(Take<ChannelMap<Real>>(problem.items * problem.channels)) {}

  Moments<Real>* partials;
  ChannelMap<Real>* maps;
};

template <typename Real>
struct BackwardWorkspace : BumpAllocator {
  BackwardWorkspace(const GroupNormProblem& problem, const Tiling& sum, void* memory)
      : BumpAllocator(memory),
        rows(problem.items * problem.channels),
        maps(Take<ChannelMap<Real>>(rows)),
        partials(Take<GradientSums<Real>>(rows * sum.chunks)),
        sums(Take<GradientSums<double>>(rows)),
        gradient_maps(Take<GradientMap<Real>>(rows)),
        terms(Take<AffineGradient>(rows)) {}

  int64_t rows;
  ChannelMap<Real>* maps;
  GradientSums<Real>* partials;
  GradientSums<double>* sums;
  GradientMap<Real>* gradient_maps;
  AffineGradient* terms;
};

}  // namespace stillvox::kernels::group_norm

#endif  // STILLVOX_KERNELS_GROUP_NORM_WORKSPACE_CUH_
