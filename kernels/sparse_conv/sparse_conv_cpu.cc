// The CPU twin. Each sum belongs to one thread, so the number of threads changes no result.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/common/cpu_scalar.h"
#include "kernels/sparse_conv/passes.h"

namespace stillvox::kernels::sparse {
namespace {

// The rows that a thread takes at once, and the longest chain of roundings over rows.
constexpr int kRun = 64;

// An array in the arithmetic type: the array itself, or a widened copy.
template <typename Real>
class Widened {
 public:
  Widened(DataType type, const void* data, int64_t count) : data_(static_cast<const Real*>(data)) {
    if (SizeOf(type) == sizeof(Real)) return;
    copy_.resize(count);
    cpu::WithType(type, [&]<typename T>(T) {
#pragma omp parallel for
      for (int64_t i = 0; i < count; ++i) {
        copy_[i] = static_cast<cpu::Accumulator<T>>(static_cast<const T*>(data)[i]);
      }
    });
    data_ = copy_.data();
  }

  const Real* data() const { return data_; }

 private:
  const Real* data_;
  std::vector<Real> copy_;
};

template <typename Real>
void Store(DataType type, const std::vector<Real>& sums, void* target, int64_t start) {
  cpu::WithType(type, [&]<typename T>(T) {
    std::ranges::transform(sums, static_cast<T*>(target) + start, [](Real sum) {
      return static_cast<T>(static_cast<cpu::Accumulator<T>>(sum));
    });
  });
}

// sums[c] += the sum over i of factors[i * factor_step] * lines[i * line_step + c]
template <typename Real>
STILLVOX_CPU_CLONES void AddProduct(const Real* factors, int64_t factor_step, int count,
                                    const Real* lines, int64_t line_step, int width, Real* sums) {
  int start = 0;
  const auto add_blocks = [&]<int kBlock>() {
    for (; start + kBlock <= width; start += kBlock) {
      Real block[kBlock] = {};
      for (int i = 0; i < count; ++i) {
        const Real factor = factors[i * factor_step];
        const Real* line = lines + i * line_step + start;
#pragma omp simd
        for (int c = 0; c < kBlock; ++c) block[c] += factor * line[c];
      }
      for (int c = 0; c < kBlock; ++c) sums[start + c] += block[c];
    }
  };
  add_blocks.template operator()<32>();
  add_blocks.template operator()<8>();
  add_blocks.template operator()<1>();
}

template <typename Real>
void Convolve(const Convolution& call) {
  const Shape& shape = call.shape;
  const int64_t channels = shape.output_channels();
  const Widened<Real> values(shape.type, call.values, shape.input_rows * shape.input_channels());
  const Widened<Real> weights(shape.type, call.weights, shape.weight_count());
#pragma omp parallel for schedule(dynamic)
  for (int first = 0; first < shape.output_rows; first += kRun) {
    const int rows = std::min(kRun, shape.output_rows - first);
    std::vector<Real> sums(rows * channels);
    for (int64_t tap = 0; tap < shape.taps; ++tap) {
      for (int row = 0; row < rows; ++row) {
        const int32_t input = call.input_of[tap * shape.output_rows + first + row];
        if (!shape.IsInputRow(input)) continue;
        for (int g = 0; g < shape.groups; ++g) {
          AddProduct(values.data() + input * shape.input_channels() + g * shape.fan_in, 1,
                     shape.fan_in,
                     weights.data() + tap * shape.fan_in * channels + g * shape.fan_out, channels,
                     shape.fan_out, &sums[row * channels + g * shape.fan_out]);
        }
      }
    }
    if (const auto* bias = static_cast<const Real*>(call.bias)) {
      for (int64_t i = 0; i < rows * channels; ++i) sums[i] += bias[i % channels];
    }
    Store(shape.type, sums, call.out, first * channels);
  }
}

template <typename Real>
void SumWeightGradient(const ParameterGradients& call, const Real* out_gradient) {
  const Shape& shape = call.shape;
  const int64_t channels = shape.output_channels();
  const int64_t input_channels = shape.input_channels();
  const Widened<Real> values(shape.type, call.values, shape.input_rows * input_channels);
#pragma omp parallel for schedule(dynamic)
  for (int64_t tap = 0; tap < shape.taps; ++tap) {
    std::vector<double> total(shape.fan_in * channels);
    std::vector<Real> sums(total.size());
    std::vector<Real> inputs(kRun * input_channels);
    std::vector<Real> d_out(kRun * channels);
    for (int row = 0; row < shape.output_rows;) {
      int pairs = 0;
      for (; row < shape.output_rows && pairs < kRun; ++row) {
        const int32_t input = call.input_of[tap * shape.output_rows + row];
        if (!shape.IsInputRow(input)) continue;
        std::copy_n(values.data() + input * input_channels, input_channels,
                    &inputs[pairs * input_channels]);
        std::copy_n(out_gradient + row * channels, channels, &d_out[pairs * channels]);
        ++pairs;
      }
      std::ranges::fill(sums, 0);
      for (int c = 0; c < input_channels; ++c) {
        const int column = c / shape.fan_in * shape.fan_out;
        AddProduct(&inputs[c], input_channels, pairs, &d_out[column], channels, shape.fan_out,
                   &sums[c % shape.fan_in * channels + column]);
      }
      for (size_t i = 0; i < total.size(); ++i) total[i] += sums[i];
    }
    Store(shape.type, total, call.weights, tap * std::ssize(total));
  }
}

template <typename Real>
void SumGradients(const ParameterGradients& call) {
  const int64_t channels = call.shape.output_channels();
  const Widened<Real> d_out(call.shape.type, call.out_gradient, call.shape.output_rows * channels);
  if (call.weights != nullptr) SumWeightGradient(call, d_out.data());
  if (call.bias == nullptr) return;
  std::vector<double> total(channels);
  for (int64_t row = 0; row < call.shape.output_rows; ++row) {
    for (int64_t c = 0; c < channels; ++c) total[c] += d_out.data()[row * channels + c];
  }
  std::ranges::copy(total, static_cast<Real*>(call.bias));
}

}  // namespace

void ConvolveOnCpu(const Convolution& call) {
  call.shape.type == DataType::kFloat64 ? Convolve<double>(call) : Convolve<float>(call);
}

void ReverseWeightsOnCpu(const Shape& shape, const void* weights, void* reversed) {
  cpu::WithType(shape.type, [&]<typename T>(T) {
#pragma omp parallel for
    for (int64_t i = 0; i < shape.weight_count(); ++i) {
      static_cast<T*>(reversed)[i] = static_cast<const T*>(weights)[shape.ReversedWeightSource(i)];
    }
  });
}

void SumGradientsOnCpu(const ParameterGradients& call) {
  call.shape.type == DataType::kFloat64 ? SumGradients<double>(call) : SumGradients<float>(call);
}

}  // namespace stillvox::kernels::sparse
