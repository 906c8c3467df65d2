// The scales and shifts of all of a network's folded norms, in one launch.
#ifndef STILLVOX_KERNELS_CONVOLUTION_CONDITIONING_H_
#define STILLVOX_KERNELS_CONVOLUTION_CONDITIONING_H_

#include <cmath>
#include <cstdint>

#include "kernels/common/types.h"

namespace stillvox::kernels {

// y = second(relu(first(x))). Unlike a library's GEMM, it rounds alike at every batch size.
struct Conditioning {
  // As (inputs + 1, outputs): the weights, and in the last row the bias.
  struct Layer {
    const float* values;
    int inputs;
    int outputs;
  };

  STILLVOX_HOST_DEVICE void Compute(int64_t index) const {
    const float* input = x + index / second.outputs * first.inputs;
    const float* weights = second.values + index % second.outputs;
    float sum = weights[int64_t{second.inputs} * second.outputs];
    for (int64_t h = 0; h < second.inputs; ++h) {
      float hidden = first.values[int64_t{first.inputs} * first.outputs + h];
      for (int64_t i = 0; i < first.inputs; ++i)
        hidden += input[i] * first.values[i * first.outputs + h];
      sum += fmaxf(hidden, 0) * weights[h * second.outputs];
    }
    y[index] = sum;
  }

  Layer first;
  Layer second;
  int64_t items;
  const float* x;  // (items, first.inputs)
  float* y;        // (items, second.outputs)
};

Status Condition(const Conditioning& problem, Executor executor);

}  // namespace stillvox::kernels

#endif  // STILLVOX_KERNELS_CONVOLUTION_CONDITIONING_H_
