// The convolutions whose windows do not overlap, on sm90: 1x1x1, and 2x2x2 down and up. Each is a
// memory-bound GEMM with a row for each coarse voxel.
//
// Tiling. Blocks are persistent. Each of their three or four warpgroups takes one 8x8 patch at a
// time (M = 64), and computes all its outputs in N tiles of 64.
//
// Pipeline. There is none. A warpgroup loads A from global memory straight into wgmma's register
// fragments and stores from its accumulators, and the other warpgroups hide its latency.
//
// Shared memory. All the weights, as unswizzled core matrices; the bias; and each warpgroup's norm
// coefficients.
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/convolution/passes.h"
#include "kernels/convolution/sm90_prologue_epilogue.cuh"
#include "kernels/ptx/compiler_fence.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace stillvox::kernels::convolution {
namespace {

using Kind = ConvolutionKind;

template <Kind kKind, int kIn, int kOut>
struct PointwiseLayout {
  // With four, the layers that keep 128 channels' moments run out of registers.
  static constexpr int kWarpgroups = kOut == 128 ? 3 : 4;
  static constexpr int kRows = RowsOf({kKind, kIn, kOut});
  static constexpr int kColumns = ColumnsOf({kKind, kIn, kOut});
  static constexpr int kWeightBytes = kRows * kColumns * 2;
  static constexpr int kNormStart = kWeightBytes + kRows * sizeof(float);
  static constexpr int kSharedBytes = kNormStart + kWarpgroups * kIn * sizeof(Affine);
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A segment is 32 values of a row, of which each lane of a quad has a vector of 8.
constexpr int kSegment = 32;
constexpr int kKStepBytes = kPointwiseTileN * kMmaK * 2;

// Where a lane's vectors are in an array of kChannels. In a fine array a row is eight voxels.
template <int kChannels, bool kFine>
class RowOffsets {
 public:
  __device__ __forceinline__ RowOffsets(const ConvolutionProblem& problem, const WorkTile& tile,
                                        int z)
      : line_(kScale * problem.extent[2] * kChannels), plane_(kScale * problem.extent[1] * line_) {
    start_ = int64_t{tile.item * problem.extent[0] + z} * kScale * plane_ +
             kScale * ((tile.y + AccumCoordinate::y()) * line_ +
                       (tile.x + AccumCoordinate::x()) * kChannels) +
             AccumCoordinate::quarter() * 8;
  }

  __device__ __forceinline__ int64_t At(int h, int segment) const {
    const int line = segment * kSegment / (kScale * kChannels);
    return start_ + (line / 2 * plane_ + (line % 2 + kScale * h) * line_) +
           segment * kSegment % (kScale * kChannels);
  }

 private:
  static constexpr int kScale = kFine ? 2 : 1;

  int line_;
  int plane_;
  int64_t start_;
};

template <Kind kKind, int kIn, int kOut>
class Pointwise {
  using Layout = PointwiseLayout<kKind, kIn, kOut>;
  // The registers hold this many segments of the input, and N tiles of the output, at a time.
  static constexpr int kSegments = std::min(Layout::kColumns, 128) / kSegment;
  static constexpr int kNTiles = kKind == Kind::kDown ? kOut / kPointwiseTileN : 1;
  static constexpr int kInputPasses = Layout::kColumns / kSegment / kSegments;
  static constexpr int kOutputPasses = Layout::kRows / kPointwiseTileN / kNTiles;
  static constexpr int kMomentSegments = kOut <= 128 ? kOut / kSegment : 0;
  using Accumulators = float[kNTiles][kPointwiseTileN / 2];

 public:
  __device__ __forceinline__ Pointwise(const ConvolutionProblem& problem, const Affine* norm)
      : problem_(problem), norm_(norm) {}

  __device__ __forceinline__ void Compute(const WorkTile& tile, int z) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      live_[h] = IsLive(problem_, tile.item, z, tile.y + AccumCoordinate::y() + h,
                        tile.x + AccumCoordinate::x());
      stored_ += live_[h] ? Layout::kRows / kOut : 0;
    }
    const RowOffsets<kIn, kKind == Kind::kDown> inputs(problem_, tile, z);
    const RowOffsets<kOut, kKind == Kind::kUp> outputs(problem_, tile, z);
    const auto* residuals = static_cast<const __half*>(problem_.residual);
#pragma unroll
    for (int pass = 0; pass < kOutputPasses; ++pass) {
      const int first_segment = 2 * pass * kNTiles;
      HalfVector<8> residual[2 * kNTiles][2];
#pragma unroll
      for (int i = 0; i < 4 * kNTiles; ++i) {
        residual[i / 2][i % 2] =
            LoadVector<8>(residuals + outputs.At(i % 2, first_segment + i / 2),
                          kKind != Kind::kDown && residuals != nullptr && live_[i % 2]);
      }
      Accumulators acc;
      StartFromBias(acc, first_segment);
#pragma unroll
      for (int part = 0; part < kInputPasses; ++part) {
        if (pass == 0) Load(inputs, part * kSegments);
        Gemm(acc, pass * kNTiles, part * kSegments);
      }
#pragma unroll
      for (int i = 0; i < 2 * kNTiles; ++i) {
        float partial[4] = {};
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          __half* target = static_cast<__half*>(problem_.y) + outputs.At(h, first_segment + i);
          float* segment = acc[i / 2] + i % 2 * 16;
          if (kKind != Kind::kDown) AddResidual(segment, h, residual[i][h]);
          if (live_[h]) StoreVoxel<8>(segment, h, target, partial);
        }
        if constexpr (kMomentSegments > 0)
          moments_[(first_segment + i) % kMomentSegments].Add(partial);
      }
    }
  }

  __device__ __forceinline__ void FlushMoments(int item) {
    if (problem_.moments == nullptr || item < 0) return;
#pragma unroll
    for (int segment = 0; segment < kMomentSegments; ++segment) {
      moments_[segment].Flush(
          problem_.moments + (item * kOut + segment * kSegment) / kMomentChannels, stored_);
    }
    stored_ = 0;
  }

 private:
  __device__ __forceinline__ static void StartFromBias(Accumulators& acc, int first_segment) {
    const auto* bias = reinterpret_cast<const float4*>(gpu::DynamicShared() + Layout::kWeightBytes);
#pragma unroll
    for (int i = 0; i < 4 * kNTiles; ++i) {
      const float4 four =
          bias[(first_segment + i / 2) * 8 + AccumCoordinate::quarter() * 2 + i % 2];
      const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        acc[i / 4][i / 2 % 2 * 16 + AccumIndex(e / 4, i % 2 * 4 + e % 4)] = values[e % 4];
      }
    }
  }

  template <typename Inputs>
  __device__ __forceinline__ void Load(const Inputs& inputs, int first_segment) {
    const auto* x = static_cast<const __half*>(problem_.x);
#pragma unroll
    for (int i = 0; i < 2 * kSegments; ++i) {
      vectors_[i / 2][i % 2] =
          LoadVector<8>(x + inputs.At(i % 2, first_segment + i / 2), live_[i % 2]);
    }
    if (kKind == Kind::k1x1x1 && problem_.norm.moments != nullptr) Normalise();
  }

  __device__ __forceinline__ void Normalise() {
#pragma unroll
    for (int i = 0; i < 4 * kSegments; ++i) {
      const float4 norms = reinterpret_cast<const float4*>(
          norm_)[i / 4 * 16 + AccumCoordinate::quarter() * 4 + i % 4];
#pragma unroll
      for (HalfVector<8>& vector : vectors_[i / 4]) {
        const float2 pair = vector.Pair(i % 4);
        vector.pairs[i % 4] =
            ptx::cvt_rn_x2<__half>(fmaf(norms.x, pair.x, norms.y), fmaf(norms.z, pair.y, norms.w));
      }
    }
  }

  __device__ __forceinline__ void Gemm(Accumulators& acc, int first_n_tile, int first_segment) {
    const auto weights = ptx::MatrixDescriptor::Make(gpu::DynamicShared(), kKStepBytes / 2, 128);
#pragma unroll
    for (auto& n_tile_acc : acc) ptx::fence_operands_and_memory(n_tile_acc);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 2 * kSegments; ++step) {
      const uint32_t* upper = vectors_[step / 2][0].pairs + step % 2 * 2;
      const uint32_t* lower = vectors_[step / 2][1].pairs + step % 2 * 2;
#pragma unroll
      for (int p = 0; p < kNTiles; ++p) {
        const int k_step = (first_n_tile + p) * Layout::kColumns / kMmaK + 2 * first_segment + step;
        ptx::wgmma_m64k16_rs<__half, kPointwiseTileN>(acc[p],
                                                      {upper[0], lower[0], upper[1], lower[1]},
                                                      weights.Advanced(k_step * kKStepBytes));
      }
    }
    ptx::wgmma_commit_group();
    ptx::wgmma_wait_group();
#pragma unroll
    for (auto& n_tile_acc : acc) ptx::fence_operands_and_memory(n_tile_acc);
  }

  const ConvolutionProblem& problem_;
  const Affine* norm_;
  bool live_[2];
  HalfVector<8> vectors_[kSegments][2];
  MomentSums<8> moments_[std::max(kMomentSegments, 1)];
  int stored_ = 0;
};

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <Kind kKind, int kIn, int kOut>
__global__ void __launch_bounds__(
    PointwiseLayout<kKind, kIn, kOut>::kWarpgroups* gpu::kWarpgroupThreads, 1)
    Sm90PointwiseKernel(const __grid_constant__ ConvolutionProblem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Layout = PointwiseLayout<kKind, kIn, kOut>;
  const int warpgroup = gpu::WarpgroupIndex();
  char* const shared = gpu::DynamicShared();
  auto* const norm = reinterpret_cast<Affine*>(shared + Layout::kNormStart) + warpgroup * kIn;
  StartWeightCopy(shared, problem.weight, Layout::kWeightBytes);
  for (int row = threadIdx.x; row < Layout::kRows; row += blockDim.x) {
    reinterpret_cast<float*>(shared + Layout::kWeightBytes)[row] =
        problem.bias == nullptr ? 0 : problem.bias[row];
  }
  TileScheduler scheduler(problem, blockIdx.x * Layout::kWarpgroups + warpgroup,
                          gridDim.x * Layout::kWarpgroups);
  Pointwise<kKind, kIn, kOut> worker(problem, norm);
  FinishWeightCopy();

  int item = -1;
  for (WorkTile tile; scheduler.Next(tile);) {
    if (tile.item != item) {
      worker.FlushMoments(item);
      item = tile.item;
      if (kKind == Kind::k1x1x1 && problem.norm.moments != nullptr) {
        FillNorm(problem, kIn, item, 1, warpgroup, norm);
      }
    }
#pragma unroll 1
    for (int z = tile.z_begin; z < tile.z_end; ++z) worker.Compute(tile, z);
  }
  worker.FlushMoments(item);
#endif
}

template <Kind kKind, int kIn, int kOut>
void LaunchIfFits(const ConvolutionProblem& problem, cudaStream_t stream) {
  using Layout = PointwiseLayout<kKind, kIn, kOut>;
  if (problem.shape.kind != kKind || problem.shape.in != kIn || problem.shape.out != kOut) return;
  gpu::Launch(Sm90PointwiseKernel<kKind, kIn, kOut>,
              {dim3(gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount)),
               Layout::kWarpgroups * gpu::kWarpgroupThreads, Layout::kSharedBytes},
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

Status Sm90Pointwise(const ConvolutionProblem& problem, cudaStream_t stream) {
  LaunchAtWidth<64>(problem, stream);
  LaunchAtWidth<128>(problem, stream);
  return gpu::LaunchStatus("convolution");
}

}  // namespace stillvox::kernels::convolution
