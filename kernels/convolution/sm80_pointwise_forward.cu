// The convolutions whose windows do not overlap, on sm80: 1x1x1, and 2x2x2 down and up. Each is a
// memory-bound GEMM with a row for each coarse voxel.
//
// Tiling. Blocks are persistent, and each keeps up to 64 KB of weights: all of them, or those of
// half the outputs. Each of its four warpgroups takes one 8x8 patch at a time, two lines to a warp
// (M = 16), and computes the block's outputs in N tiles of 64.
//
// Pipeline. There is none. A warp loads A from global memory straight into the MMA's fragments and
// stores from its accumulators, and the other warps hide its latency.
//
// Shared memory. PointwiseShared.
#include "kernels/common/fragment.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/convolution/passes.h"
#include "kernels/convolution/prologue_epilogue.cuh"
#include "kernels/ptx/cp_async.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/mma.cuh"

namespace stillvox::kernels::convolution {
namespace {

using Kind = ConvolutionKind;

constexpr int kWarpgroups = 4;
// A segment is 32 values of a row, of which each lane of a quad has a vector of 8.
constexpr int kSegment = 32;

template <ConvolutionShape kShape>
struct PointwiseShared {
  static constexpr int kColumns = ColumnsOf(kShape);
  // How many blocks share a patch's outputs.
  static constexpr int kSplits = CeilDiv(RowsOf(kShape) * kColumns * 2, 64 * 1024);
  static constexpr int kRows = RowsOf(kShape) / kSplits;

  // As (N tile, K step, half of it, column).
  HalfVector<8> weights[kRows / kPointwiseTileN][kColumns / kMmaK][2][kPointwiseTileN];
  alignas(16) float bias[kRows];
  Affine norm[kWarpgroups][kShape.in];
};

// A lane's vectors in an array of kChannels. In a fine array a row of the GEMM is eight voxels.
template <int kChannels, bool kFine>
class LaneVectors {
 public:
  // Segments are counted from `first_segment`, which starts a plane if the array is fine.
  __device__ __forceinline__ LaneVectors(const ConvolutionProblem& problem, const WorkTile& tile,
                                         int z, int first_segment)
      : line_(kSide * problem.extent[2] * kChannels), plane_(kSide * problem.extent[1] * line_) {
    start_ = int64_t{tile.item * problem.extent[0] + z} * kSide * plane_ +
             kSide * (tile.y + AccumCoordinate::y()) * line_ +
             kSide * (tile.x + AccumCoordinate::x()) * kChannels + 8 * AccumCoordinate::quarter();
    start_ = At(0, first_segment);
  }

  __device__ __forceinline__ int64_t At(int h, int segment) const {
    constexpr int kPerLine = kSide * kChannels / kSegment;
    const int line = kFine ? segment / kPerLine : 0;
    return start_ + (line / 2 * plane_ + (line % 2 + kSide * h) * line_) +
           (segment - line * kPerLine) * kSegment;
  }

 private:
  static constexpr int kSide = kFine ? 2 : 1;

  int line_;
  int plane_;
  int64_t start_;
};

template <Kind kKind, int kIn, int kOut>
class PointwiseWarp {
 public:
  using Shared = PointwiseShared<ConvolutionShape{kKind, kIn, kOut}>;

  __device__ __forceinline__ PointwiseWarp(const ConvolutionProblem& problem, const Shared& shared,
                                           int warpgroup, int split)
      : problem_(problem), shared_(shared), warpgroup_(warpgroup), split_(split) {}

  __device__ __forceinline__ void Compute(const WorkTile& tile, int z) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      live_[h] = IsLive(problem_, tile.item, z, tile.y + AccumCoordinate::y() + h,
                        tile.x + AccumCoordinate::x());
      stored_ += live_[h] ? Shared::kRows / kChannels : 0;
    }
    const Inputs inputs(problem_, tile, z, 0);
    const Outputs outputs(problem_, tile, z, split_ * Shared::kRows / kSegment);
    const auto* residuals = static_cast<const __half*>(problem_.residual);
    if (kKind != Kind::kDown) Load(inputs, 0);
#pragma unroll 1
    for (int n_tile = 0; n_tile < Shared::kRows / kPointwiseTileN; n_tile += kTilesPerTurn) {
#pragma unroll
      for (int t = 0; t < kTilesPerTurn; ++t) {
        const int first = 2 * (n_tile + t);
        [[maybe_unused]] HalfVector<8> residual[2][2];
        gpu::AccumFragment acc[4];
        StartFromBias(acc, first);
        if constexpr (kKind == Kind::kDown) {
          static_assert(Shared::kRows == kPointwiseTileN, "the inputs are read for one N tile");
#pragma unroll
          for (int segment = 0; segment < Shared::kColumns / kSegment; segment += kSegments) {
            Load(inputs, segment);
            Multiply(acc, 0, segment);
          }
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            residual[i / 2][i % 2] = LoadVector<8>(residuals + outputs.At(i % 2, first + i / 2),
                                                   residuals != nullptr && live_[i % 2]);
          }
          Multiply(acc, n_tile + t, 0);
        }
#pragma unroll
        for (int s = 0; s < 2; ++s) {
          float values[16];
#pragma unroll
          for (int e = 0; e < 16; ++e) values[e] = acc[2 * s + e / 8].at[e % 8];
          float partial[4] = {};
#pragma unroll
          for (int h = 0; h < 2; ++h) {
            if constexpr (kKind != Kind::kDown) AddResidual(values, h, residual[s][h]);
            __half* target = static_cast<__half*>(problem_.y) + outputs.At(h, first + s);
            if (live_[h]) StoreVoxel<8>(values, h, target, partial);
          }
          if constexpr (kKeepsMoments) moments_[(2 * t + s) % kMomentSegments].Add(partial);
        }
      }
    }
  }

  __device__ __forceinline__ void FlushMoments(int item) {
    if (!kKeepsMoments || problem_.moments == nullptr || item < 0) return;
    const int channel = item * kOut + split_ * kChannels % kOut;
#pragma unroll
    for (int s = 0; s < kMomentSegments; ++s) {
      moments_[s].Flush(problem_.moments + (channel + s * kSegment) / kMomentChannels, stored_);
    }
    stored_ = 0;
  }

 private:
  using Inputs = LaneVectors<kIn, kKind == Kind::kDown>;
  using Outputs = LaneVectors<kOut, kKind == Kind::kUp>;
  // The registers hold this many segments of the input at a time.
  static constexpr int kSegments = std::min(Shared::kColumns, 128) / kSegment;
  // The output channels that a block writes.
  static constexpr int kChannels = std::min(kOut, Shared::kRows);
  static constexpr bool kKeepsMoments = kOut <= 128;
  static constexpr int kMomentSegments = kKeepsMoments ? kChannels / kSegment : 1;
  // Enough for the index of the moments to be a constant.
  static constexpr int kTilesPerTurn = CeilDiv(kMomentSegments, 2);

  __device__ __forceinline__ void StartFromBias(gpu::AccumFragment (&acc)[4],
                                                int first_segment) const {
    const float* bias = shared_.bias + first_segment * kSegment + 8 * AccumCoordinate::quarter();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto [a, b, c, d] =
          *reinterpret_cast<const float4*>(bias + i / 2 * kSegment + i % 2 * 4);
      acc[i] = {{a, b, a, b, c, d, c, d}};
    }
  }

  __device__ __forceinline__ void Load(const Inputs& inputs, int first_segment) {
    const auto* x = static_cast<const __half*>(problem_.x);
#pragma unroll
    for (int i = 0; i < 2 * kSegments; ++i) {
      vectors_[i / 2][i % 2] =
          LoadVector<8>(x + inputs.At(i % 2, first_segment + i / 2), live_[i % 2]);
    }
    if (kKind != Kind::k1x1x1 || problem_.norm.moments == nullptr) return;
    const Affine* norm = shared_.norm[warpgroup_] + 8 * AccumCoordinate::quarter();
#pragma unroll
    for (int i = 0; i < 4 * kSegments; ++i) {
      const float4 two = *reinterpret_cast<const float4*>(norm + i / 4 * kSegment + i % 4 * 2);
#pragma unroll
      for (HalfVector<8>& vector : vectors_[i / 4]) {
        const float2 pair = vector.Pair(i % 4);
        vector.pairs[i % 4] =
            ptx::cvt_rn_x2<__half>(fmaf(two.x, pair.x, two.y), fmaf(two.z, pair.y, two.w));
      }
    }
  }

  __device__ __forceinline__ void Multiply(gpu::AccumFragment (&acc)[4], int n_tile,
                                           int first_segment) const {
#pragma unroll
    for (int step = 0; step < 2 * kSegments; ++step) {
      const uint32_t* upper = vectors_[step / 2][0].pairs + step % 2 * 2;
      const uint32_t* lower = vectors_[step / 2][1].pairs + step % 2 * 2;
      const HalfVector<8>* columns =
          shared_.weights[n_tile][2 * first_segment + step][gpu::LdmatrixB::vector()];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        gpu::OperandFragment b;
        ptx::ldmatrix_x4<false>(b.pair, columns + 16 * i + gpu::LdmatrixB::row());
        gpu::Mma16x16<__half>(acc[i], {{upper[0], lower[0], upper[1], lower[1]}}, b);
      }
    }
  }

  const ConvolutionProblem& problem_;
  const Shared& shared_;
  const int warpgroup_;
  const int split_;
  bool live_[2];
  HalfVector<8> vectors_[kSegments][2];
  MomentSums<8> moments_[kMomentSegments];
  int stored_ = 0;
};

template <Kind kKind, int kIn, int kOut>
__global__ void __launch_bounds__(kWarpgroups* gpu::kWarpgroupThreads, 1)
    Sm80PointwiseKernel(const __grid_constant__ ConvolutionProblem problem) {
  using Shared = typename PointwiseWarp<kKind, kIn, kOut>::Shared;
  auto& shared = *reinterpret_cast<Shared*>(gpu::DynamicShared());
  const int warpgroup = gpu::WarpgroupIndex();
  const int split = blockIdx.x % Shared::kSplits;
  StartWeightCopy(reinterpret_cast<char*>(shared.weights),
                  static_cast<const char*>(problem.weight) + split * sizeof(shared.weights),
                  sizeof(shared.weights));
  for (int row = threadIdx.x; row < Shared::kRows; row += blockDim.x) {
    shared.bias[row] = problem.bias == nullptr ? 0 : problem.bias[split * Shared::kRows + row];
  }
  TileScheduler scheduler(problem, blockIdx.x / Shared::kSplits * kWarpgroups + warpgroup,
                          gridDim.x / Shared::kSplits * kWarpgroups);
  PointwiseWarp<kKind, kIn, kOut> warp(problem, shared, warpgroup, split);
  ptx::cp_async_wait_group();
  __syncthreads();

  int item = -1;
  for (WorkTile tile; scheduler.Next(tile);) {
    if (tile.item != item) {
      warp.FlushMoments(item);
      item = tile.item;
      if (kKind == Kind::k1x1x1 && problem.norm.moments != nullptr) {
        FillNorm(problem, kIn, item, 1, warpgroup, shared.norm[warpgroup]);
      }
    }
#pragma unroll 1
    for (int z = tile.z_begin; z < tile.z_end; ++z) warp.Compute(tile, z);
  }
  warp.FlushMoments(item);
}

template <Kind kKind, int kIn, int kOut>
void LaunchIfFits(const ConvolutionProblem& problem, cudaStream_t stream) {
  using Shared = typename PointwiseWarp<kKind, kIn, kOut>::Shared;
  static_assert(sizeof(Shared) <= 99 * 1024);
  if (problem.shape.kind != kKind || problem.shape.in != kIn || problem.shape.out != kOut) return;
  const int blocks_per_split =
      std::max(gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount) / Shared::kSplits, 1);
  gpu::Launch(Sm80PointwiseKernel<kKind, kIn, kOut>,
              {dim3(blocks_per_split * Shared::kSplits), kWarpgroups * gpu::kWarpgroupThreads,
               sizeof(Shared)},
              stream, problem);
}

// The layers of a level that is kWidth wide.
template <int kWidth>
void LaunchAtWidth(const ConvolutionProblem& problem, cudaStream_t stream) {
  LaunchIfFits<Kind::kDown, kWidth / 2, kWidth>(problem, stream);
  LaunchIfFits<Kind::k1x1x1, kWidth, kWidth>(problem, stream);
  LaunchIfFits<Kind::k1x1x1, kWidth, 3 * kWidth>(problem, stream);
  LaunchIfFits<Kind::kUp, kWidth, kWidth / 2>(problem, stream);
}

}  // namespace

Status Sm80Pointwise(const ConvolutionProblem& problem, cudaStream_t stream) {
  LaunchAtWidth<64>(problem, stream);
  LaunchAtWidth<128>(problem, stream);
  return gpu::LaunchStatus("convolution");
}

}  // namespace stillvox::kernels::convolution
