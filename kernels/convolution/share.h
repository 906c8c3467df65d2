// Which voxels are live, and which of them each worker computes.
#ifndef STILLVOX_KERNELS_CONVOLUTION_SHARE_H_
#define STILLVOX_KERNELS_CONVOLUTION_SHARE_H_

#include <array>
#include <cstdint>

#include "kernels/convolution/convolution.h"
#include "kernels/convolution/layout.h"

namespace stillvox::kernels::convolution {

// `z` is inside the volume; `y` and `x` need not be.
STILLVOX_HOST_DEVICE bool IsLive(const ConvolutionProblem& problem, int item, int z, int y, int x) {
  const std::array<int, 3>& extent = problem.extent;
  if (y < 0 || y >= extent[1] || x < 0 || x >= extent[2]) return false;
  if (problem.mask.bricks == nullptr) return true;
  const int shift = problem.mask.shift;
  const auto count = [&](int axis) { return ((extent[axis] - 1) >> shift) + 1; };
  const int line = (item * count(0) + (z >> shift)) * count(1) + (y >> shift);
  return problem.mask.bricks[line * count(2) + (x >> shift)] != 0;
}

// Whether plane `z` may have other live voxels than the one before.
STILLVOX_HOST_DEVICE bool StartsBrick(const BrickMask& mask, int z) {
  return mask.bricks != nullptr && (z & ((1 << mask.shift) - 1)) == 0;
}

// Consecutive patches of one column. `y` and `x` are its corner.
struct Run {
  int item;
  int y;
  int x;
  int z_begin;
  int z_end;
};

// One worker's patches. Every worker gets as many, to within one.
//
// While there are enough whole columns, the workers take one each. They then march through z
// abreast, and find their halos in L2. The rest is cut wherever the count says.
class Share {
 public:
  STILLVOX_HOST_DEVICE Share(const ConvolutionProblem& problem, int worker, int workers)
      : problem_(problem), workers_(workers), column_(worker) {
    const BrickMask& mask = problem.mask;
    int planes = mask.planes;
    if (mask.bricks == nullptr) {
      const int columns = problem.items * Across(1) * Across(2);
      whole_columns_ = columns - columns % workers;
      planes = columns % workers * problem.extent[0];
    }
    next_ = static_cast<int>(int64_t{planes} * worker / workers);
    end_ = static_cast<int>(int64_t{planes} * (worker + 1) / workers);
    if (mask.bricks == nullptr) return;
    column_ = 0;
    for (int after = mask.column_count; after - column_ > 1;) {
      const int middle = (column_ + after) / 2;
      if (mask.columns[middle].planes_before <= next_) {
        column_ = middle;
      } else {
        after = middle;
      }
    }
  }

  STILLVOX_HOST_DEVICE bool Next(Run& run) {
    const int depth = problem_.extent[0];
    if (column_ < whole_columns_) {
      run = InColumn(column_, 0);
      column_ += workers_;
      return true;
    }
    if (next_ == end_) return false;
    if (problem_.mask.bricks == nullptr) {
      run = InColumn(whole_columns_ + next_ / depth, next_ % depth);
    } else {
      const LiveColumn& live = problem_.mask.columns[column_++];
      run = {live.item, live.y, live.x, live.z_begin + next_ - live.planes_before, live.z_end};
    }
    if (run.z_end - run.z_begin > end_ - next_) run.z_end = run.z_begin + end_ - next_;
    next_ += run.z_end - run.z_begin;
    return true;
  }

 private:
  STILLVOX_HOST_DEVICE int Across(int axis) const { return CeilDiv(problem_.extent[axis], kPatch); }

  STILLVOX_HOST_DEVICE Run InColumn(int column, int z) const {
    const int line = column / Across(2);
    return {line / Across(1), line % Across(1) * kPatch, column % Across(2) * kPatch, z,
            problem_.extent[0]};
  }

  const ConvolutionProblem& problem_;
  int workers_;
  int column_;
  int whole_columns_ = 0;
  // Among the patches that are not in whole columns.
  int next_;
  int end_;
};

}  // namespace stillvox::kernels::convolution

#endif  // STILLVOX_KERNELS_CONVOLUTION_SHARE_H_
