// The SIMT kernels, for float32, float64 and odd channel counts, and the dispatch to the sm80 ones.
#include <algorithm>
#include <utility>

#include "kernels/common/launch.cuh"
#include "kernels/sparse_conv/passes.h"
#include "kernels/sparse_conv/sm80_launchers.cuh"

namespace stillvox::kernels::sparse {
namespace {

// A thread has a 4x4 tile of accumulators, and so loads two values for every four FMAs.
constexpr int kThreadTile = 4;
// The longest chain of roundings before a run joins the total.
constexpr int kRun = 64;

template <typename Real>
struct Accumulators {
  __device__ void AddOuterProduct(const Real (&left)[kThreadTile],
                                  const Real (&right)[kThreadTile]) {
    for (int i = 0; i < kThreadTile * kThreadTile; ++i)
      run[i] += left[i / kThreadTile] * right[i % kThreadTile];
  }

  __device__ void EndRun() {
    for (int i = 0; i < kThreadTile * kThreadTile; ++i) total[i] += std::exchange(run[i], 0);
  }

  Real run[kThreadTile * kThreadTile] = {};
  Real total[kThreadTile * kThreadTile] = {};
};

// Up to kThreadTile neighbouring channels within one group.
struct Channels {
  __host__ __device__ static int PerGroup(int fan) { return CeilDiv(fan, kThreadTile); }

  __device__ Channels(int fan, int group, int index)
      : first(group * fan + index * kThreadTile),
        count(min(fan - index * kThreadTile, kThreadTile)) {}

  template <typename T, typename Real>
  __device__ void Load(const T* row, Real (&values)[kThreadTile]) const {
    for (int c = 0; c < kThreadTile; ++c)
      values[c] = c < count ? static_cast<Real>(row[first + c]) : 0;
  }

  int first;
  int count;
};

template <typename T>
__global__ void SimtConvolveKernel(const __grid_constant__ Convolution call, int64_t threads) {
  using Real = gpu::Accumulator<T>;
  const Shape& shape = call.shape;
  gpu::ForEachIndex(threads, [&](int64_t index) {
    const int per_group = Channels::PerGroup(shape.fan_out);
    const int group = index / per_group % shape.groups;
    const int first_row = index / per_group / shape.groups * kThreadTile;
    const Channels out(shape.fan_out, group, index % per_group);
    Accumulators<Real> sums;
    for (int64_t tap = 0; tap < shape.taps; ++tap) {
      const T* rows[kThreadTile] = {};
      bool any = false;
      for (int r = 0; r < kThreadTile; ++r) {
        if (first_row + r >= shape.output_rows) continue;
        const int32_t input = call.input_of[tap * shape.output_rows + first_row + r];
        if (!shape.IsInputRow(input)) continue;
        rows[r] = static_cast<const T*>(call.values) + input * shape.input_channels();
        any = true;
      }
      if (!any) continue;
      for (int c = 0; c < shape.fan_in; ++c) {
        Real values[kThreadTile];
        Real weights[kThreadTile];
        for (int r = 0; r < kThreadTile; ++r) {
          values[r] = rows[r] ? static_cast<Real>(rows[r][group * shape.fan_in + c]) : 0;
        }
        out.Load(static_cast<const T*>(call.weights) +
                     (tap * shape.fan_in + c) * shape.output_channels(),
                 weights);
        sums.AddOuterProduct(values, weights);
      }
      sums.EndRun();
    }
    Real bias[kThreadTile] = {};
    if (call.bias != nullptr) out.Load(static_cast<const Real*>(call.bias), bias);
    for (int i = 0; i < kThreadTile * kThreadTile; ++i) {
      const int row = first_row + i / kThreadTile;
      if (row >= shape.output_rows || i % kThreadTile >= out.count) continue;
      static_cast<T*>(call.out)[row * shape.output_channels() + out.first + i % kThreadTile] =
          static_cast<T>(sums.total[i] + bias[i % kThreadTile]);
    }
  });
}

template <typename T>
__global__ void SimtWgradKernel(const __grid_constant__ ParameterGradients call, int splits,
                                int64_t threads) {
  using Real = gpu::Accumulator<T>;
  const Shape& shape = call.shape;
  gpu::ForEachIndex(threads, [&](int64_t index) {
    const auto take = [&](int base) {
      return static_cast<int>(std::exchange(index, index / base) % base);
    };
    const int out_index = take(Channels::PerGroup(shape.fan_out));
    const int group = take(shape.groups);
    const int in_index = take(Channels::PerGroup(shape.fan_in));
    const int64_t tap = take(shape.taps);
    const Channels in(shape.fan_in, group, in_index);
    const Channels out(shape.fan_out, group, out_index);
    const SplitRows rows(shape, index, splits);
    Accumulators<Real> sums;
    for (int row = rows.begin; row < rows.end; ++row) {
      if (row % kRun == 0) sums.EndRun();
      const int32_t input = call.input_of[tap * shape.output_rows + row];
      if (!shape.IsInputRow(input)) continue;
      Real values[kThreadTile];
      Real d_out[kThreadTile];
      in.Load(static_cast<const T*>(call.values) + input * shape.input_channels(), values);
      out.Load(static_cast<const T*>(call.out_gradient) + row * shape.output_channels(), d_out);
      sums.AddOuterProduct(values, d_out);
    }
    sums.EndRun();
    Real* const partial = static_cast<Real*>(call.partials) + index * shape.weight_count();
    for (int i = 0; i < kThreadTile * kThreadTile; ++i) {
      if (i / kThreadTile >= in.count || i % kThreadTile >= out.count) continue;
      const int64_t line = tap * shape.fan_in + in_index * kThreadTile + i / kThreadTile;
      partial[line * shape.output_channels() + out.first + i % kThreadTile] = sums.total[i];
    }
  });
}

template <typename T>
__global__ void SimtBiasGradientKernel(const __grid_constant__ ParameterGradients call,
                                       int splits) {
  const int64_t channels = call.shape.output_channels();
  gpu::ForEachIndex(splits * channels, [&](int64_t index) {
    const SplitRows rows(call.shape, index / channels, splits);
    const T* const d_out = static_cast<const T*>(call.out_gradient) + index % channels;
    double sum = 0;
#pragma unroll 16
    for (int row = rows.begin; row < rows.end; ++row) {
      sum += static_cast<gpu::Accumulator<T>>(d_out[row * channels]);
    }
    static_cast<gpu::Accumulator<T>*>(call.partials)[index] = sum;
  });
}

template <typename T>
__global__ void ReduceSplitsKernel(const gpu::Accumulator<T>* partials, int split_count,
                                   int64_t count, T* gradient) {
  gpu::ForEachIndex(count, [&](int64_t index) {
    double sum = 0;
#pragma unroll 16
    for (int split = 0; split < split_count; ++split) sum += partials[split * count + index];
    gradient[index] = static_cast<T>(static_cast<gpu::Accumulator<T>>(sum));
  });
}

template <typename T>
void ReduceSplits(const void* partials, int split_count, int64_t count, void* gradient,
                  cudaStream_t stream) {
  gpu::Launch(ReduceSplitsKernel<T>, gpu::GridFor(count), stream,
              static_cast<const gpu::Accumulator<T>*>(partials), split_count, count,
              static_cast<T*>(gradient));
}

template <typename T>
__global__ void ReverseWeightsKernel(const __grid_constant__ Shape shape, const T* weights,
                                     T* reversed) {
  gpu::ForEachIndex(shape.weight_count(),
                    [&](int64_t i) { reversed[i] = weights[shape.ReversedWeightSource(i)]; });
}

}  // namespace

void ConvolveOnGpu(const Convolution& call, cudaStream_t stream) {
  const Shape& shape = call.shape;
  if (Sm80Covers(shape, call.values, call.weights, call.out)) {
    return Sm80Convolve(call, stream);
  }
  const int64_t threads = int64_t{CeilDiv(shape.output_rows, kThreadTile)} * shape.groups *
                          Channels::PerGroup(shape.fan_out);
  gpu::WithType(shape.type, [&]<typename T>(T) {
    gpu::Launch(SimtConvolveKernel<T>, gpu::GridFor(threads), stream, call, threads);
  });
}

void ReverseWeightsOnGpu(const Shape& shape, const void* weights, void* reversed,
                         cudaStream_t stream) {
  gpu::WithType(shape.type, [&]<typename T>(T) {
    gpu::Launch(ReverseWeightsKernel<T>, gpu::GridFor(shape.weight_count()), stream, shape,
                static_cast<const T*>(weights), static_cast<T*>(reversed));
  });
}

void SumGradientsOnGpu(const ParameterGradients& call, cudaStream_t stream) {
  const Shape& shape = call.shape;
  gpu::WithType(shape.type, [&]<typename T>(T) {
    if (call.weights != nullptr) {
      if (shape.input_rows > 0 && shape.output_rows > 0 &&
          Sm80Covers(shape, call.values, call.out_gradient)) {
        Sm80Wgrad(call, stream);
      } else {
        const int64_t threads = int64_t{shape.splits()} * shape.taps * shape.groups *
                                Channels::PerGroup(shape.fan_in) *
                                Channels::PerGroup(shape.fan_out);
        gpu::Launch(SimtWgradKernel<T>, gpu::GridFor(threads), stream, call, shape.splits(),
                    threads);
      }
      ReduceSplits<T>(call.partials, shape.splits(), shape.weight_count(), call.weights, stream);
    }
    if (call.bias != nullptr) {
      // A bias is smaller than the weights, so the same workspace holds more splits of it.
      const int splits =
          std::min<int64_t>(int64_t{shape.splits()} * shape.taps * shape.fan_in, 1024);
      gpu::Launch(SimtBiasGradientKernel<T>, gpu::GridFor(splits * shape.output_channels()), stream,
                  call, splits);
      ReduceSplits<gpu::Accumulator<T>>(call.partials, splits, shape.output_channels(), call.bias,
                                        stream);
    }
  });
}

}  // namespace stillvox::kernels::sparse
