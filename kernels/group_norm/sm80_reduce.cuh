// The sm80 kernels' reductions over a warp or a block, each in a fixed order.
#ifndef STILLVOX_KERNELS_GROUP_NORM_SM80_REDUCE_CUH_
#define STILLVOX_KERNELS_GROUP_NORM_SM80_REDUCE_CUH_

#include "kernels/group_norm/sm80_vector_math.cuh"

namespace stillvox::kernels::group_norm {

// Sums down the columns of a block, which are a power of two: first within each
// warp, and then over the warps' parts in shared memory.
template <typename Traits>
class ColumnSums {
 public:
  __device__ explicit ColumnSums(const TileScheduler& scheduler) : scheduler_(scheduler) {}

  // How many parts a channel has.
  __device__ int parts() const {
    return Traits::kChannelsLast ? blockDim.x / 32 : CeilDiv(scheduler_.rows, 32);
  }

  // Gives each lane the sums over its warp's part of its column.
  template <int N>
  __device__ void AddLanes(float& count, float (&sums)[Traits::kChannels][N]) const {
    const int nearest = Traits::kChannelsLast ? scheduler_.columns : 1;
#pragma unroll 1
    for (int distance = Traits::kChannelsLast ? 16 : min(scheduler_.rows, 32) / 2;
         distance >= nearest; distance /= 2) {
      count += __shfl_xor_sync(0xffffffff, count, distance);
#pragma unroll
      for (int i = 0; i < Traits::kChannels * N; ++i) {
        sums[i / N][i % N] += __shfl_xor_sync(0xffffffff, sums[i / N][i % N], distance);
      }
    }
  }

  // Stores part(slot) for each of the lane's channels, between two barriers.
  template <typename Partial, typename Part>
  __device__ void StoreParts(Partial* shared, Part part) const {
    const int row = scheduler_.Row(Traits::kChannelsLast, threadIdx.x);
    __syncthreads();
    if (Traits::kChannelsLast ? threadIdx.x % 32 < scheduler_.columns : row % 32 == 0) {
      const int own = (Traits::kChannelsLast ? threadIdx.x : row) / 32;
#pragma unroll
      for (int i = 0; i < Traits::kChannels; ++i) {
        shared[Index(
            own, scheduler_.Column(Traits::kChannelsLast, threadIdx.x) * Traits::kChannels + i)] =
            part(i);
      }
    }
    __syncthreads();
  }

  __device__ int Index(int part, int channel) const {
    return part * scheduler_.tile_channels + Swizzle<Traits>(channel);
  }

  // Of what LaneMaps::AddGradient has summed. Thread c gets channel c of the tile.
  __device__ GradientSums<float> Gradients(int steps, bool silu,
                                           float (&sums)[Traits::kChannels][3],
                                           GradientSums<float>* shared) const {
    float count = steps * (8 / Traits::kChannels);
    AddLanes(count, sums);
    StoreParts(shared, [&](int i) {
      return GradientSums<float>{count, sums[i][0], sums[i][1], sums[i][2]};
    });
    GradientSums<float> total;
    if (threadIdx.x < scheduler_.tile_channels) {
#pragma unroll 4
      for (int part = 0; part < parts(); ++part) total.Merge(shared[Index(part, threadIdx.x)]);
    }
    const float factor = silu ? 0.5F : 1;
    return {total.count, total.centred, total.dz * factor, total.dz_centred * factor};
  }

 private:
  const TileScheduler& scheduler_;
};

// Gives each lane the sums over its aligned run of `lanes` lanes, rounded up to a power of two.
template <int N>
__device__ void SumLanes(double (&values)[N], int lanes) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (double& value : values) value += __shfl_xor_sync(0xffffffff, value, distance);
  }
}

// Gives the block's first `threads` threads the sums over it.
template <int N, int kWarps>
__device__ void SumWarps(double (&values)[N], double (&shared)[N][kWarps], int threads) {
  SumLanes(values, 32);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (threadIdx.x % 32 == 0) shared[i][threadIdx.x / 32] = values[i];
  }
  __syncthreads();
  if (threadIdx.x / 32 * 32 >= threads) return;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = shared[i][threadIdx.x % kWarps];
  SumLanes(values, kWarps);
}

}  // namespace stillvox::kernels::group_norm

#endif  // STILLVOX_KERNELS_GROUP_NORM_SM80_REDUCE_CUH_
