// Both passes without tensor cores: for float32, whose accuracy TF32 cannot reach, for float64, and
// for halos too large for shared memory. A team of head_size / 8 threads takes each voxel.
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
  __device__ void Add(Real weight, const Slice<Real>& slice) {
    for (int c = 0; c < kSlice; ++c) run_[c] += weight * slice[c];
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

// A team's view of one head of one item.
template <typename T>
class Team {
 public:
  using Real = gpu::Accumulator<T>;

  // `row` counts through (batch, heads, z, y, x).
  __device__ Team(const AttentionSpec& spec, const Windows& windows, const AttentionInputs& inputs,
                  int64_t row)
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
    const unsigned team = ((1U << size_) - 1) << (threadIdx.x % 32 & -size_);
    for (int step = 1; step < size_; step *= 2) sum += __shfl_xor_sync(team, sum, step);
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
  __device__ bool leads() const { return (threadIdx.x & (size_ - 1)) == 0; }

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

// Calls visit(team) for each voxel of each head and item that falls to this thread's team.
template <typename T, typename Call, typename Visit>
__device__ void ForEachRow(const Call& call, const Windows& windows, Visit&& visit) {
  const int team_size = call.spec.head_size / kSlice;
  gpu::ForEachIndex(
      call.spec.batch * call.spec.heads * windows.voxels() * team_size,
      [&](int64_t i) { visit(Team<T>(call.spec, windows, call.inputs, i / team_size)); });
}

// Calls visit(key, bias index) for the live keys of the team's query.
template <typename T, typename Visit>
__device__ void ForEachKey(const Windows& windows, const Team<T>& team, Visit&& visit) {
  windows.ForEachPartner<Owner::kQuery>(team.voxel, [&](const Voxel& key, int bias_index) {
    if (team.IsLive(key)) visit(key, bias_index);
  });
}

template <typename T>
__global__ void ForwardKernel(const __grid_constant__ ForwardCall call,
                              const __grid_constant__ Windows windows) {
  using Real = gpu::Accumulator<T>;
  ForEachRow<T>(call, windows, [&](const Team<T>& team) {
    if (call.inputs.skip_dead_queries && !team.IsLive(team.voxel)) return;
    const auto q = team.Load(call.inputs.q, team.voxel);
    Sum<Real> out;
    double total = 0;
    Real peak = -3e38F;
    ForEachKey(windows, team, [&](const Voxel& key, int bias_index) {
      const Real logit = team.Logit(q, team.Load(call.inputs.k, key), bias_index);
      if (logit > peak) {
        const Real shrink = exp(peak - logit);
        out.Scale(shrink);
        total *= shrink;
        peak = logit;
      }
      const Real weight = exp(logit - peak);
      total += weight;
      out.Add(weight, team.Load(call.inputs.v, key));
    });
    team.Store(out, total == 0 ? 0 : 1 / total, call.outputs.out);
    if (call.outputs.log_sum_exp != nullptr && team.leads()) {
      call.outputs.log_sum_exp[team.RowAt(team.voxel)] = total == 0 ? INFINITY : peak + log(total);
    }
  });
}

// A pair's softmax weight, and the gradient of its logit.
template <typename T>
struct Pair {
  using Real = gpu::Accumulator<T>;

  __device__ Pair(const BackwardCall& call, const Team<T>& team, const Voxel& query,
                  const Slice<Real>& q, const Slice<Real>& d_out, Real delta, const Slice<Real>& k,
                  const Slice<Real>& v, int bias_index)
      : weight(exp(static_cast<Real>(team.Logit(q, k, bias_index) -
                                     call.outputs.log_sum_exp[team.RowAt(query)]))),
        slope(weight * (team.Dot(d_out, v) - delta)) {}

  Real weight;
  Real slope;
};

template <typename T>
__global__ void QueryGradientsKernel(const __grid_constant__ BackwardCall call,
                                     const __grid_constant__ Windows windows,
                                     gpu::Accumulator<T>* deltas) {
  ForEachRow<T>(call, windows, [&](const Team<T>& team) {
    const auto q = team.Load(call.inputs.q, team.voxel);
    const auto d_out = team.Load(call.gradients.out, team.voxel);
    const auto delta = team.Dot(d_out, team.Load(call.outputs.out, team.voxel));
    if (team.leads()) deltas[team.RowAt(team.voxel)] = delta;
    Sum<gpu::Accumulator<T>> dq;
    ForEachKey(windows, team, [&](const Voxel& key, int bias_index) {
      const auto k = team.Load(call.inputs.k, key);
      const Pair<T> pair(call, team, team.voxel, q, d_out, delta, k, team.Load(call.inputs.v, key),
                         bias_index);
      dq.Add(pair.slope, k);
    });
    team.Store(dq, team.scale, call.gradients.q);
  });
}

template <typename T>
__global__ void KeyGradientsKernel(const __grid_constant__ BackwardCall call,
                                   const __grid_constant__ Windows windows,
                                   const gpu::Accumulator<T>* deltas) {
  ForEachRow<T>(call, windows, [&](const Team<T>& team) {
    const auto k = team.Load(call.inputs.k, team.voxel);
    const auto v = team.Load(call.inputs.v, team.voxel);
    Sum<gpu::Accumulator<T>> dk;
    Sum<gpu::Accumulator<T>> dv;
    if (team.IsLive(team.voxel)) {
      windows.ForEachPartner<Owner::kKey>(team.voxel, [&](const Voxel& query, int bias_index) {
        const auto q = team.Load(call.inputs.q, query);
        const auto d_out = team.Load(call.gradients.out, query);
        const Pair<T> pair(call, team, query, q, d_out, deltas[team.RowAt(query)], k, v,
                           bias_index);
        dk.Add(pair.slope, q);
        dv.Add(pair.weight, d_out);
      });
    }
    team.Store(dk, team.scale, call.gradients.k);
    team.Store(dv, 1, call.gradients.v);
  });
}

// A block sums the slopes of one tap of one head over its share of the queries.
template <typename T>
__global__ void BiasGradientKernel(const __grid_constant__ BackwardCall call,
                                   const __grid_constant__ Windows windows,
                                   const gpu::Accumulator<T>* deltas, gpu::Accumulator<T>* shares) {
  const Voxel tap = windows.TapAt(blockIdx.x % windows.tap_count());
  const int64_t head = blockIdx.x / windows.tap_count();
  const int teams = kThreads / (call.spec.head_size / kSlice);
  double sum = 0;
  for (int64_t item = 0; item < call.spec.batch; ++item) {
    for (int i = blockIdx.y * teams + threadIdx.x * teams / kThreads; i < windows.voxels();
         i += gridDim.y * teams) {
      const Team<T> team(call.spec, windows, call.inputs,
                         (item * call.spec.heads + head) * windows.voxels() + i);
      Voxel key;
      if (!windows.FindKey(team.voxel, tap, key) || !team.IsLive(key)) continue;
      const Pair<T> pair(call, team, team.voxel, team.Load(call.inputs.q, team.voxel),
                         team.Load(call.gradients.out, team.voxel), deltas[team.RowAt(team.voxel)],
                         team.Load(call.inputs.k, key), team.Load(call.inputs.v, key),
                         windows.BiasIndex(tap));
      if (team.leads()) sum += pair.slope;
    }
  }
  __shared__ double sums[kThreads];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int i = 1; i < kThreads; ++i) sum += sums[i];
  shares[int64_t{blockIdx.y} * gridDim.x + blockIdx.x] = sum;
}

gpu::Grid GridOfRows(const AttentionSpec& spec) {
  return gpu::GridFor(spec.batch * spec.heads * Windows(spec).voxels() * spec.head_size / kSlice);
}

}  // namespace

void PlainForward(const ForwardCall& call, cudaStream_t stream) {
  gpu::WithType(call.spec.type, [&]<typename T>(T) {
    gpu::Launch(ForwardKernel<T>, GridOfRows(call.spec), stream, call, Windows(call.spec));
  });
}

void PlainBackward(const BackwardCall& call, const BackwardWorkspace& workspace,
                   cudaStream_t stream) {
  const Windows windows(call.spec);
  gpu::WithType(call.spec.type, [&]<typename T>(T) {
    auto* deltas = static_cast<gpu::Accumulator<T>*>(workspace.query_scalars);
    gpu::Launch(QueryGradientsKernel<T>, GridOfRows(call.spec), stream, call, windows, deltas);
    gpu::Launch(KeyGradientsKernel<T>, GridOfRows(call.spec), stream, call, windows, deltas);
    if (call.gradients.bias == nullptr) return;
    const dim3 blocks(call.spec.heads * windows.tap_count(), kPlainBiasShares);
    gpu::Launch(BiasGradientKernel<T>, {blocks, kThreads}, stream, call, windows, deltas,
                static_cast<gpu::Accumulator<T>*>(workspace.bias_shares));
  });
}

}  // namespace stillvox::kernels::attention
