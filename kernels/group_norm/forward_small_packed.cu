// The forward pass of small 16-bit groups, one a block. Its time is latency, so it has few
// instructions, all in float32, and one barrier unless there is a `pre`.
#include "kernels/group_norm/packed.cuh"

namespace stillvox::kernels::group_norm {
namespace {

template <typename F>
__global__ void __launch_bounds__(kGroupThreads)
    GroupNormSmallPacked(GroupNormProblem problem, Pieces pieces, GroupNormOutputs outputs) {
  constexpr int kWarps = kGroupThreads / 32;
  // For a group of mean 0 and variance 1.
  __shared__ ChannelMap<float> table[kSmallGroupChannels];
  __shared__ Moments<float> warps[kWarps];
  uint4* held = reinterpret_cast<uint4*>(gpu::DynamicShared()) + threadIdx.x;
  const Piece piece = pieces.At(blockIdx.x);
  const Run run = pieces.RunOf(piece, F::kLast, threadIdx.x);
#pragma unroll 1
  for (int step = 0; step < run.steps; ++step) {
    gpu::CopyAsync16(held + step * blockDim.x,
                     static_cast<const uint4*>(problem.x) + run.vector + step * pieces.step_vectors,
                     true);
  }
  gpu::CommitCopies();
  if (threadIdx.x < pieces.tile_channels) {
    const int last = static_cast<int>(problem.channels) - 1;
    const int channel =
        min(piece.tile * pieces.tile_channels + static_cast<int>(threadIdx.x), last);
    const FetchedChannel own(problem, piece.item, channel);
    const float factor = 1 + own.scale.Value<float>(problem.scale);
    table[Place<F>(threadIdx.x)] = {
        -own.pre.Value<float>(problem.pre), own.weight.Value<float>(problem.weight, 1) * factor,
        own.bias.Value<float>(problem.bias) * factor + own.shift.Value<float>(problem.shift)};
  }
  const int first = pieces.Column(F::kLast, threadIdx.x) * F::kChannels;
  float centres[F::kChannels] = {};
  if (problem.pre.data != nullptr) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < F::kChannels; ++i) centres[i] = table[Place<F>(first + i)].centre;
  }

  // Distances from the warp's first value, and their squares.
  gpu::WaitForCopies();
  const float own_first = run.steps > 0 ? Unpacked<F>(held[0])[0] - centres[0] : 0;
  const float pivot = __shfl_sync(0xffffffff, own_first, 0);
  float distances = 0, squares = 0;
#pragma unroll 1
  for (int step = 0; step < run.steps; ++step) {
    Unpacked<F> x(held[step * blockDim.x]);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float distance = x[i] - (pivot + centres[F::kLast ? i : 0]);
      distances += distance;
      squares += distance * distance;
    }
  }
  const float count = 8 * __reduce_add_sync(0xffffffff, run.steps);
  distances = WarpSum(distances);
  squares = WarpSum(squares);
  const float own_shift = __fdividef(distances, max(count, 1.0F));
  if (threadIdx.x % 32 == 0) {
    warps[threadIdx.x / 32] = {count, pivot + own_shift, squares - distances * own_shift};
  }
  __syncthreads();

  // The same over the warps, from the first one's mean.
  const Moments<float> part =
      threadIdx.x % kWarps < blockDim.x / 32 ? warps[threadIdx.x % kWarps] : Moments<float>{};
  const float centre = warps[0].mean;
  const float distance = part.mean - centre;
  float sums[] = {part.count, part.count * distance, part.m2 + part.count * distance * distance};
#pragma unroll
  for (int apart = kWarps / 2; apart > 0; apart /= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(0xffffffff, sum, apart);
  }
  const float share = __fdividef(1, max(sums[0], 1.0F));
  const float shift = sums[1] * share;
  const float spread = sums[2] * share - shift * shift;
  const float variance = spread < 0 ? 0 : spread;
  const float padded = variance + static_cast<float>(problem.eps);
  LaneMaps<F> maps(table, first, problem.silu);
  maps.Rescale(centre + shift, padded == 0 ? 0 : rsqrtf(padded));
#pragma unroll 1
  for (int step = 0; step < run.steps; ++step) {
    static_cast<uint4*>(outputs.y)[run.vector + step * pieces.step_vectors] =
        maps.Output(held[step * blockDim.x]);
  }
  if (threadIdx.x == 0) {
    WriteIfWanted<float>(outputs.mean, blockIdx.x, centre + shift);
    WriteIfWanted<float>(outputs.variance, blockIdx.x, variance);
  }
}

}  // namespace

Status ForwardSmallPacked(const GroupNormProblem& problem, const Tiling& tiling,
                          const GroupNormOutputs& outputs, CUstream_st* stream) {
  const Pieces pieces(problem, tiling);
  const int threads = tiling.columns * tiling.rows;
  const int shared_bytes = tiling.steps * threads * 16;
  WithPackedForm(problem, [&]<typename F>(F) {
    if (shared_bytes > 32 << 10) {
      cudaFuncSetAttribute(GroupNormSmallPacked<F>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           kGroupSteps * kGroupThreads * 16);
    }
    GroupNormSmallPacked<F>
        <<<pieces.count, threads, shared_bytes, stream>>>(problem, pieces, outputs);
  });
  return gpu::LaunchStatus("group norm");
}

}  // namespace stillvox::kernels::group_norm
