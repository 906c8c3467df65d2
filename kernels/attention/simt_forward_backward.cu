// Attention without tensor cores: for float32, whose accuracy TF32 cannot reach, for float64, and
// for halos too large for shared memory. head_size / 8 neighbouring threads take each row, with 8
// channels each, and read its columns straight from global memory.
#include <array>
#include <cmath>
#include <utility>

#include "kernels/attention/launchers.cuh"
#include "kernels/attention/window.h"
#include "kernels/common/launch.cuh"

namespace stillvox::kernels::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kSlice = 8;

// A thread's channels of a row.
template <typename Real>
using Slice = std::array<Real, kSlice>;

// A weighted sum of slices. It adds them in runs, which keeps each chain of roundings short.
template <typename Real>
class Sum {
 public:
  __device__ void Add(Real prob, const Slice<Real>& slice) {
    for (int c = 0; c < kSlice; ++c) run_[c] += prob * slice[c];
    if (++count_ % 16 != 0) return;
    for (int c = 0; c < kSlice; ++c) past_[c] += std::exchange(run_[c], 0);
  }

  __device__ void Scale(Real factor) {
    for (int c = 0; c < kSlice; ++c) {
      run_[c] *= factor;
      past_[c] *= factor;
    }
  }

  __device__ Real operator[](int c) const { return past_[c] + run_[c]; }

 private:
  Slice<Real> past_ = {};
  Slice<Real> run_ = {};
  int count_ = 0;
};

// The threads that share one row, and their view of its head and item.
template <typename T>
class RowThreads {
 public:
  using Real = gpu::Accumulator<T>;

  // `row` counts through (batch, heads, z, y, x).
  __device__ RowThreads(const AttentionSpec& spec, const Windows& windows,
                        const AttentionInputs& inputs, int64_t row)
      : voxel(windows.VoxelAt(row % windows.voxels())),
        scale(1 / sqrt(static_cast<Real>(spec.head_size))),
        windows_(windows),
        inputs_(inputs),
        size_(spec.head_size / kSlice),
        item_(row / windows.voxels() / spec.heads),
        head_(row / windows.voxels() % spec.heads),
        first_row_(row - row % windows.voxels()) {}

  __device__ Slice<Real> Load(const HeadArray<const void*>& array, const Voxel& at) const {
    const Stored stored = *SliceOf<const Stored>(RowOf<const T>(array, item_, head_, at));
    Slice<Real> slice;
    for (int c = 0; c < kSlice; ++c) slice[c] = static_cast<Real>(stored.at[c]);
    return slice;
  }

  __device__ void Store(const Sum<Real>& sum, Real factor, const HeadArray<void*>& array) const {
    Stored stored;
    for (int c = 0; c < kSlice; ++c) stored.at[c] = static_cast<T>(sum[c] * factor);
    *SliceOf<Stored>(RowOf<T>(array, item_, head_, voxel)) = stored;
  }

  __device__ Real Dot(const Slice<Real>& a, const Slice<Real>& b) const {
    Real sum = 0;
    for (int c = 0; c < kSlice; ++c) sum += a[c] * b[c];
    const unsigned members = ((1U << size_) - 1) << (threadIdx.x % 32 & -size_);
    for (int step = 1; step < size_; step *= 2) sum += __shfl_xor_sync(members, sum, step);
    return sum;
  }

  __device__ Real Logit(const Slice<Real>& q, const Slice<Real>& k, int bias_index) const {
    const auto* bias = static_cast<const Real*>(inputs_.bias);
    return fma(Dot(q, k), scale, bias ? bias[head_ * windows_.bias_count() + bias_index] : 0);
  }

  __device__ bool IsLive(const Voxel& key) const {
    return inputs_.key_mask == nullptr ||
           inputs_.key_mask[item_ * windows_.voxels() + windows_.IndexOf(key)] != 0;
  }

  __device__ int64_t RowAt(const Voxel& at) const { return first_row_ + windows_.IndexOf(at); }
  __device__ bool is_leader() const { return (threadIdx.x & (size_ - 1)) == 0; }

  const Voxel voxel;
  const Real scale;

 private:
  struct alignas(16) Stored {
    T at[kSlice];
  };

  template <typename S, typename U>
  __device__ S* SliceOf(U* row) const {
    return reinterpret_cast<S*>(row) + (threadIdx.x & (size_ - 1));
  }

  const Windows& windows_;
  const AttentionInputs& inputs_;
  int size_;
  int64_t item_;
  int64_t head_;
  int64_t first_row_;
};

// Calls visit(threads) for each row that this thread has a part in.
template <typename T, typename Call, typename Visit>
__device__ void ForEachRow(const Call& call, const Windows& windows, Visit&& visit) {
  const int threads_per_row = call.spec.head_size / kSlice;
  gpu::ForEachIndex(call.spec.batch * call.spec.heads * windows.voxels() * threads_per_row,
                    [&](int64_t i) {
                      visit(RowThreads<T>(call.spec, windows, call.inputs, i / threads_per_row));
                    });
}

// Calls visit(key, bias index) for the live keys of the threads' query.
template <typename T, typename Visit>
__device__ void ForEachKey(const Windows& windows, const RowThreads<T>& threads, Visit&& visit) {
  windows.ForEachColumn<RowType::kQuery>(threads.voxel, [&](const Voxel& key, int bias_index) {
    if (threads.IsLive(key)) visit(key, bias_index);
  });
}

template <typename T>
__global__ void SimtForwardKernel(const __grid_constant__ ForwardCall call,
                                  const __grid_constant__ Windows windows) {
  using Real = gpu::Accumulator<T>;
  ForEachRow<T>(call, windows, [&](const RowThreads<T>& threads) {
    if (call.inputs.skip_dead_queries && !threads.IsLive(threads.voxel)) return;
    const auto q = threads.Load(call.inputs.q, threads.voxel);
    Sum<Real> out;
    double row_sum = 0;
    Real row_max = -3e38F;
    ForEachKey(windows, threads, [&](const Voxel& key, int bias_index) {
      const Real logit = threads.Logit(q, threads.Load(call.inputs.k, key), bias_index);
      if (logit > row_max) {
        const Real rescale = exp(row_max - logit);
        out.Scale(rescale);
        row_sum *= rescale;
        row_max = logit;
      }
      const Real prob = exp(logit - row_max);
      row_sum += prob;
      out.Add(prob, threads.Load(call.inputs.v, key));
    });
    threads.Store(out, row_sum == 0 ? 0 : 1 / row_sum, call.outputs.out);
    if (call.outputs.log_sum_exp != nullptr && threads.is_leader()) {
      call.outputs.log_sum_exp[threads.RowAt(threads.voxel)] =
          row_sum == 0 ? INFINITY : row_max + log(row_sum);
    }
  });
}

// One element of P and of dS: the probability of a query and a key, and the gradient of their
// logit.
template <typename T>
struct Pair {
  using Real = gpu::Accumulator<T>;

  __device__ Pair(const BackwardCall& call, const RowThreads<T>& threads, const Voxel& query,
                  const Slice<Real>& q, const Slice<Real>& d_out, Real delta, const Slice<Real>& k,
                  const Slice<Real>& v, int bias_index)
      : prob(exp(static_cast<Real>(threads.Logit(q, k, bias_index) -
                                   call.outputs.log_sum_exp[threads.RowAt(query)]))),
        d_score(prob * (threads.Dot(d_out, v) - delta)) {}

  Real prob;
  Real d_score;
};

template <typename T>
__global__ void SimtBackwardDqKernel(const __grid_constant__ BackwardCall call,
                                     const __grid_constant__ Windows windows,
                                     gpu::Accumulator<T>* deltas) {
  ForEachRow<T>(call, windows, [&](const RowThreads<T>& threads) {
    const auto q = threads.Load(call.inputs.q, threads.voxel);
    const auto d_out = threads.Load(call.gradients.out, threads.voxel);
    const auto delta = threads.Dot(d_out, threads.Load(call.outputs.out, threads.voxel));
    if (threads.is_leader()) deltas[threads.RowAt(threads.voxel)] = delta;
    Sum<gpu::Accumulator<T>> dq;
    ForEachKey(windows, threads, [&](const Voxel& key, int bias_index) {
      const auto k = threads.Load(call.inputs.k, key);
      const Pair<T> pair(call, threads, threads.voxel, q, d_out, delta, k,
                         threads.Load(call.inputs.v, key), bias_index);
      dq.Add(pair.d_score, k);
    });
    threads.Store(dq, threads.scale, call.gradients.q);
  });
}

template <typename T>
__global__ void SimtBackwardDkDvKernel(const __grid_constant__ BackwardCall call,
                                       const __grid_constant__ Windows windows,
                                       const gpu::Accumulator<T>* deltas) {
  ForEachRow<T>(call, windows, [&](const RowThreads<T>& threads) {
    const auto k = threads.Load(call.inputs.k, threads.voxel);
    const auto v = threads.Load(call.inputs.v, threads.voxel);
    Sum<gpu::Accumulator<T>> dk;
    Sum<gpu::Accumulator<T>> dv;
    if (threads.IsLive(threads.voxel)) {
      windows.ForEachColumn<RowType::kKey>(threads.voxel, [&](const Voxel& query, int bias_index) {
        const auto q = threads.Load(call.inputs.q, query);
        const auto d_out = threads.Load(call.gradients.out, query);
        const Pair<T> pair(call, threads, query, q, d_out, deltas[threads.RowAt(query)], k, v,
                           bias_index);
        dk.Add(pair.d_score, q);
        dv.Add(pair.prob, d_out);
      });
    }
    threads.Store(dk, threads.scale, call.gradients.k);
    threads.Store(dv, 1, call.gradients.v);
  });
}

// A block sums dS for one tap of one head, over its part of the queries.
template <typename T>
__global__ void SimtBiasGradientKernel(const __grid_constant__ BackwardCall call,
                                       const __grid_constant__ Windows windows,
                                       const gpu::Accumulator<T>* deltas,
                                       gpu::Accumulator<T>* partials) {
  const Voxel tap = windows.TapAt(blockIdx.x % windows.tap_count());
  const int64_t head = blockIdx.x / windows.tap_count();
  const int rows_per_block = kThreads / (call.spec.head_size / kSlice);
  double sum = 0;
  for (int64_t item = 0; item < call.spec.batch; ++item) {
    for (int i = blockIdx.y * rows_per_block + threadIdx.x * rows_per_block / kThreads;
         i < windows.voxels(); i += gridDim.y * rows_per_block) {
      const RowThreads<T> threads(call.spec, windows, call.inputs,
                                  (item * call.spec.heads + head) * windows.voxels() + i);
      Voxel key;
      if (!windows.FindKey(threads.voxel, tap, key) || !threads.IsLive(key)) continue;
      const Pair<T> pair(call, threads, threads.voxel, threads.Load(call.inputs.q, threads.voxel),
                         threads.Load(call.gradients.out, threads.voxel),
                         deltas[threads.RowAt(threads.voxel)], threads.Load(call.inputs.k, key),
                         threads.Load(call.inputs.v, key), windows.BiasIndex(tap));
      if (threads.is_leader()) sum += pair.d_score;
    }
  }
  __shared__ double sums[kThreads];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int i = 1; i < kThreads; ++i) sum += sums[i];
  partials[int64_t{blockIdx.y} * gridDim.x + blockIdx.x] = sum;
}

gpu::Grid GridOfRows(const AttentionSpec& spec) {
  return gpu::GridFor(spec.batch * spec.heads * Windows(spec).voxels() * spec.head_size / kSlice);
}

}  // namespace

void SimtForward(const ForwardCall& call, cudaStream_t stream) {
  gpu::WithType(call.spec.type, [&]<typename T>(T) {
    gpu::Launch(SimtForwardKernel<T>, GridOfRows(call.spec), stream, call, Windows(call.spec));
  });
}

void SimtBackward(const BackwardCall& call, const BackwardWorkspace& workspace,
                  cudaStream_t stream) {
  const Windows windows(call.spec);
  gpu::WithType(call.spec.type, [&]<typename T>(T) {
    auto* deltas = static_cast<gpu::Accumulator<T>*>(workspace.softmax_stats);
    gpu::Launch(SimtBackwardDqKernel<T>, GridOfRows(call.spec), stream, call, windows, deltas);
    gpu::Launch(SimtBackwardDkDvKernel<T>, GridOfRows(call.spec), stream, call, windows, deltas);
    if (call.gradients.bias == nullptr) return;
    const dim3 blocks(call.spec.heads * windows.tap_count(), kSimtBiasPartials);
    gpu::Launch(SimtBiasGradientKernel<T>, {blocks, kThreads}, stream, call, windows, deltas,
                static_cast<gpu::Accumulator<T>*>(workspace.bias_partials));
  });
}

}  // namespace stillvox::kernels::attention
