// The implementations behind sparse_conv.h. Their arguments are checked.
#ifndef STILLVOX_KERNELS_SPARSE_CONV_PASSES_H_
#define STILLVOX_KERNELS_SPARSE_CONV_PASSES_H_

#include <algorithm>
#include <cstdint>
#include <string>

#include "kernels/sparse_conv/sparse_conv.h"

namespace stillvox::kernels::sparse {

constexpr int64_t kMaxRows = int64_t{1} << 30;

Status Error(const std::string& message);
// Refuses CUDA in a build without it.
Status CheckExecutor(Executor executor);
// Whether the work since the last check was accepted.
Status StatusOf(Executor executor);

// A checked spec.
struct Shape {
  explicit Shape(const SparseConvSpec& spec)
      : type(spec.type),
        input_rows(spec.input_rows),
        output_rows(spec.output_rows),
        taps(spec.taps),
        groups(spec.groups),
        fan_in(spec.input_channels / spec.groups),
        fan_out(spec.output_channels / spec.groups) {}

  // The convolution that takes the output's gradient to the input's.
  Shape Reversed() const {
    Shape reversed = *this;
    std::swap(reversed.input_rows, reversed.output_rows);
    std::swap(reversed.fan_in, reversed.fan_out);
    return reversed;
  }

  STILLVOX_HOST_DEVICE int64_t input_channels() const { return groups * fan_in; }
  STILLVOX_HOST_DEVICE int64_t output_channels() const { return groups * fan_out; }
  STILLVOX_HOST_DEVICE int64_t weight_count() const { return output_channels() * taps * fan_in; }

  // Anything else in a map counts as absent, so no map can make a kernel read out of bounds.
  STILLVOX_HOST_DEVICE bool IsInputRow(int32_t row) const {
    return static_cast<uint32_t>(row) < static_cast<uint32_t>(input_rows);
  }

  // Where element `index` of the weights of Reversed() is among this shape's.
  STILLVOX_HOST_DEVICE int64_t ReversedWeightSource(int64_t index) const {
    const int64_t column = index % input_channels();
    const int64_t line = index / input_channels();
    return (line / fan_out * fan_in + column % fan_in) * output_channels() +
           column / fan_in * fan_out + line % fan_out;
  }

  // Split-K: the gradients of the weights and the bias are summed over this many ranges of output
  // rows, and then over the ranges. The count depends on the shape alone, and so does the order of
  // the sums.
  int splits() const {
    constexpr int64_t kSumsInAll = 1 << 22;
    const int64_t wanted = std::min<int64_t>(kSumsInAll / weight_count(), output_rows / 256);
    return static_cast<int>(std::clamp<int64_t>(wanted, 1, 1024));
  }

  DataType type;
  int input_rows;
  int output_rows;
  int taps;
  int groups;
  int fan_in;  // The channels of one group.
  int fan_out;
};

struct Convolution {
  Shape shape;
  const void* values;
  const void* weights;
  const void* bias;
  const int32_t* input_of;
  void* out;
};

struct ParameterGradients {
  Shape shape;
  const void* values;
  const void* out_gradient;
  const int32_t* input_of;
  void* weights;  // Either may be null.
  void* bias;
  void* partials;  // Room for shape.splits() * shape.weight_count() sums.
};

void ConvolveOnCpu(const Convolution& call);
void ReverseWeightsOnCpu(const Shape& shape, const void* weights, void* reversed);
void SumGradientsOnCpu(const ParameterGradients& call);

void ConvolveOnGpu(const Convolution& call, CUstream_st* stream);
void ReverseWeightsOnGpu(const Shape& shape, const void* weights, void* reversed,
                         CUstream_st* stream);
void SumGradientsOnGpu(const ParameterGradients& call, CUstream_st* stream);

}  // namespace stillvox::kernels::sparse

#endif  // STILLVOX_KERNELS_SPARSE_CONV_PASSES_H_
