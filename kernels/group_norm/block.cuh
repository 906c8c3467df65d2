// What the kernels of both passes share: their traits, a loop over a thread's vectors, and
// reductions in a fixed order.
#ifndef STILLVOX_KERNELS_GROUP_NORM_BLOCK_CUH_
#define STILLVOX_KERNELS_GROUP_NORM_BLOCK_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/common/cuda_support.cuh"
#include "kernels/group_norm/algebra.h"
#include "kernels/group_norm/tiling.h"

namespace stillvox::kernels::group_norm {

// The element type, layout and vector width that a kernel is compiled for.
template <typename T, bool Last, int Width, typename Arithmetic = gpu::Accumulator<T>>
struct KernelTraits {
  using Element = T;
  using Real = Arithmetic;
  static constexpr bool kChannelsLast = Last;
  static constexpr int kWidth = Width;
  // The different channels in one vector.
  static constexpr int kChannels = Last ? Width : 1;

  struct alignas(sizeof(T) * Width) Vector {
    T values[Width];
  };

  __device__ static Vector Load(const void* array, int64_t element) {
    return *reinterpret_cast<const Vector*>(static_cast<const T*>(array) + element);
  }

  // The hardware's approximate exponential and reciprocal are far finer than 16-bit rounding.
  __device__ static Real Sigmoid(Real z) {
    if constexpr (sizeof(T) == 2) {
      return __fdividef(1.0F, 1.0F + __expf(-z));
    } else {
      return 1 / (1 + exp(-z));
    }
  }

  __device__ static Real Output(Real x, const ChannelMap<Real>& map, bool silu) {
    const Real z = (x - map.centre) * map.gain + map.offset;
    return silu ? z * Sigmoid(z) : z;
  }
};

template <typename Function>
void WithTraits(const GroupNormProblem& problem, Function function) {
  gpu::WithType(problem.type, [&]<typename T>(T) {
    constexpr int kWidth = 16 / sizeof(T);
    if (VectorWidth(problem) == 1) {
      problem.channels_last ? function(KernelTraits<T, true, 1>{})
                            : function(KernelTraits<T, false, 1>{});
    } else {
      problem.channels_last ? function(KernelTraits<T, true, kWidth>{})
                            : function(KernelTraits<T, false, kWidth>{});
    }
  });
}

// Visits each live element of the thread's vectors as visit(channel slot, x, other), where `other`
// is read from `second` if kTwoInputs. If `visit` returns a value, that goes to `out`, and masked
// elements get 0. A vector is read before its place in `out` is written, so the two may alias.
template <typename Traits, bool kTwoInputs = false, typename Visit>
__device__ void ForEachElement(const GroupNormProblem& problem, const ThreadSlice& slice,
                               const void* second, void* out, Visit visit) {
  using Real = typename Traits::Real;
  using Vector = typename Traits::Vector;
  constexpr bool kWrites = !std::is_void_v<decltype(visit(0, Real{}, Real{}))>;
  const auto process = [&](int64_t element, const Vector& a, const Vector& b, auto is_live) {
    [[maybe_unused]] Vector result;
#pragma unroll
    for (int i = 0; i < Traits::kWidth; ++i) {
      const int slot = Traits::kChannelsLast ? i : 0;
      const auto x = static_cast<Real>(a.values[i]);
      const auto other = static_cast<Real>(b.values[i]);
      if constexpr (kWrites) {
        result.values[i] = typename Traits::Element(is_live(i) ? visit(slot, x, other) : Real{0});
      } else if (is_live(i)) {
        visit(slot, x, other);
      }
    }
    if constexpr (kWrites) {
      *reinterpret_cast<Vector*>(static_cast<typename Traits::Element*>(out) + element) = result;
    }
  };

  int step = 0;
  int64_t element = slice.element;
  if (problem.mask == nullptr) {
    // Four loads in flight for each input are what it takes to fill the memory system.
    constexpr int kBatch = 4;
#pragma unroll 1
    for (; step + kBatch <= slice.steps; step += kBatch, element += kBatch * slice.element_step) {
      Vector a[kBatch];
      Vector b[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        a[i] = Traits::Load(problem.x, element + i * slice.element_step);
        b[i] = kTwoInputs ? Traits::Load(second, element + i * slice.element_step) : a[i];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        process(element + i * slice.element_step, a[i], b[i], [](int) { return true; });
      }
    }
  }
#pragma unroll 1
  for (; step < slice.steps; ++step, element += slice.element_step) {
    const Vector a = Traits::Load(problem.x, element);
    const Vector b = kTwoInputs ? Traits::Load(second, element) : a;
    const int64_t voxel = slice.voxel + step * slice.voxel_step;
    process(element, a, b, [&](int i) {
      return problem.mask == nullptr || problem.mask[voxel + (Traits::kChannelsLast ? 0 : i)] != 0;
    });
  }
}

// Merges every thread's partial results down its column. Afterwards shared[c] belongs to channel c
// of the tile. `shared` holds kThreads * F::kChannels values.
template <typename Traits, typename Partial>
__device__ void MergeRows(const Tiling& tiling, const ThreadSlice& slice,
                          const Partial (&own)[Traits::kChannels], Partial* shared) {
  const int channels = tiling.tile_channels;
  if (slice.in_tile) {
#pragma unroll
    for (int i = 0; i < Traits::kChannels; ++i) {
      shared[slice.row * channels + slice.column * Traits::kChannels + i] = own[i];
    }
  }
  __syncthreads();
  // Each round folds up to eight rows into one.
  for (int rows = tiling.rows; rows > 1;) {
    const int kept = CeilDiv(rows, 8) * channels;
    for (int i = threadIdx.x; i < kept; i += kThreads) {
      Partial merged = shared[i];
      for (int j = i + kept; j < rows * channels; j += kept) merged.Merge(shared[j]);
      shared[i] = merged;
    }
    rows = CeilDiv(rows, 8);
    __syncthreads();
  }
}

// Copies a tile's merged results to `partials`, laid out as (items, channels, chunks).
template <typename Partial>
__device__ void WritePartials(const GroupNormProblem& problem, const Tiling& tiling,
                              const ThreadSlice& slice, const Partial* shared, Partial* partials) {
  for (int i = threadIdx.x; i < tiling.tile_channels; i += kThreads) {
    const int64_t channel = int64_t{slice.tile} * tiling.tile_channels + i;
    if (channel >= problem.channels) return;
    partials[(slice.item * problem.channels + channel) * tiling.chunks + slice.chunk] = shared[i];
  }
}

// Every lane gets the same bits, because addition commutes.
template <typename Real>
__device__ Real WarpSum(Real value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffff, value, distance);
  }
  return value;
}

// Replaces each value by its sum over the block.
template <int N>
__device__ void BlockSum(double (&values)[N]) {
  __shared__ double shared[32][N];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] = WarpSum(values[i]);
    if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32][i] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] = WarpSum(threadIdx.x % 32 < blockDim.x / 32 ? shared[threadIdx.x % 32][i] : 0);
  }
}

}  // namespace stillvox::kernels::group_norm

#endif  // STILLVOX_KERNELS_GROUP_NORM_BLOCK_CUH_
