// The 3x3x3 convolution from 32 channels to one on sm80. An implicit GEMM would waste seven of an
// MMA's eight columns, so here the columns are the 27 taps. An output is then the sum of 27 of the
// GEMM's results, each from another voxel.
//
// Tiling. Blocks are persistent, and each steps along z through a stack of 8x8 patches. Seven
// producer warps each take 16 voxels of the 10x10 halo, which they load from global memory straight
// into the MMA's fragments and normalise there. Two consumer warps have a thread for each output.
//
// Pipeline. A producer loads kAhead planes ahead. Its results pass through two stages, with one
// barrier a plane.
//
// Shared memory. HeadShared.
#include "kernels/common/launch.cuh"
#include "kernels/convolution/passes.h"
#include "kernels/convolution/prologue_epilogue.cuh"
#include "kernels/ptx/ld_st.cuh"
#include "kernels/ptx/mma.cuh"

namespace stillvox::kernels::convolution {
namespace {

constexpr int kIn = 32;
constexpr int kHalo = kPatch + 2;
constexpr int kProducerWarps = CeilDiv(kHalo * kHalo, 16);
constexpr int kProducers = 32 * kProducerWarps;
constexpr int kThreads = kProducers + kPatch * kPatch;
constexpr int kBlocksPerSm = 2;
constexpr int kAhead = 2;
// Within a plane.
constexpr int kTaps = 9;

struct HeadShared {
  // As (stage, pair of columns, voxel of the halo). The padding separates a quad's banks.
  alignas(16) float2 results[2][16][16 * kProducerWarps + 4];
};

// The driver keeps 1 KB of an SM's 100 for each block.
static_assert(kBlocksPerSm * (sizeof(HeadShared) + 1024) <= 100 * 1024);

// A pair of columns is one tap with the first two z taps. Those of the third follow.
__device__ __forceinline__ int TapOfColumn(int column) {
  return column < 2 * kTaps ? column % 2 * kTaps + column / 2 : column;
}

// Of the halo: the voxel in a producer's row `h` of the MMA.
__device__ __forceinline__ int HaloVoxel(int h) { return threadIdx.x / 4 * 2 + h; }

// A producer's eight channels in its two voxels of one plane. They are zero if the voxel is dead.
struct LanePlane {
  HalfVector<8> vectors[2];
  int live;
};

// Loads the planes of a tile's halo, each in turn. Any after those are dead.
class HaloReader {
 public:
  __device__ __forceinline__ HaloReader(const ConvolutionProblem& problem, const WorkTile& tile)
      : problem_(problem), tile_(tile), z_(tile.z_begin - 1) {
    const auto [depth, height, width] = problem.extent;
    const int64_t voxel = ((tile.item * depth + z_) * height + y()) * width + x();
    source_ = static_cast<const __half*>(problem.x) + voxel * kIn + 8 * AccumCoordinate::quarter();
    FindLive();
  }

  __device__ __forceinline__ LanePlane Next() {
    LanePlane plane = {.live = live_};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      ptx::ld_global_v4_if(live_ >> h & 1, plane.vectors[h].pairs, source_ + h * kIn);
    }
    source_ += problem_.extent[1] * problem_.extent[2] * kIn;
    ++z_;
    if (z_ == 0 || z_ >= tile_.z_end || StartsBrick(problem_.mask, z_)) FindLive();
    return plane;
  }

 private:
  __device__ __forceinline__ int y() const { return tile_.y - 1 + HaloVoxel(0) / kHalo; }
  __device__ __forceinline__ int x() const { return tile_.x - 1 + HaloVoxel(0) % kHalo; }

  __device__ __forceinline__ void FindLive() {
    live_ = 0;
    if (z_ < 0 || z_ > tile_.z_end || z_ >= problem_.extent[0] || y() > tile_.y + kPatch) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) live_ |= int{IsLive(problem_, tile_.item, z_, y(), x() + h)} << h;
  }

  const ConvolutionProblem& problem_;
  const WorkTile& tile_;
  int z_;
  const __half* source_;
  int live_;
};

__device__ __forceinline__ void Produce(const ConvolutionProblem& problem, HeadShared& shared) {
  const int quarter = AccumCoordinate::quarter();
  // The B fragments of two K steps. K is permuted so that a lane has eight neighbouring channels.
  HalfVector<8> weights[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int tap = TapOfColumn(min(8 * i + gpu::LaneIndex() / 4, 3 * kTaps - 1));
    const int at = PackedIndex({.in = kIn, .out = 1}, 0, tap * kIn + 8 * quarter);
    weights[i] = LoadVector<8>(static_cast<const __half*>(problem.weight) + at, true);
  }
  const bool has_norm = problem.norm.moments != nullptr;
  // Halved, for ActivatePair.
  Affine norm[8] = {};
  TileScheduler scheduler(problem, blockIdx.x, gridDim.x);
  int item = -1;
  int stage = 0;
  for (WorkTile tile; scheduler.Next(tile);) {
    if (has_norm && tile.item != item) {
      item = tile.item;
      // Each warp has all 32 channels. A barrier of the producers alone would upset racecheck.
      const Affine own = AffineOf(problem.norm, kIn, item, gpu::LaneIndex());
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        norm[c] = {__shfl_sync(~0U, own.gain / 2, 8 * quarter + c),
                   __shfl_sync(~0U, own.offset / 2, 8 * quarter + c)};
      }
    }
    HaloReader reader(problem, tile);
    LanePlane planes[kAhead];
#pragma unroll
    for (LanePlane& plane : planes) plane = reader.Next();
    for (int z = tile.z_begin - 1; z <= tile.z_end;) {
#pragma unroll
      for (LanePlane& plane : planes) {
        if (z++ > tile.z_end) break;
        uint32_t a[2][4];
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const uint32_t pair = plane.vectors[e % 2].pairs[e / 2];
          const uint32_t activated = ActivatePair(pair, norm + e / 2 * 2);
          a[e / 4][e % 4] = has_norm && (plane.live >> e % 2 & 1) != 0 ? activated : pair;
        }
        plane = reader.Next();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float acc[4] = {};
          ptx::mma_m16n8k16<__half>(acc, a[0], weights[i].pairs[0], weights[i].pairs[1]);
          ptx::mma_m16n8k16<__half>(acc, a[1], weights[i].pairs[2], weights[i].pairs[3]);
          reinterpret_cast<float4&>(shared.results[stage][4 * i + quarter][HaloVoxel(0)]) = {
              acc[0], acc[1], acc[2], acc[3]};
        }
        ptx::bar_sync<kThreads, 1>();
        stage ^= 1;
      }
    }
  }
}

__device__ __forceinline__ void Consume(const ConvolutionProblem& problem,
                                        const HeadShared& shared) {
  const auto [depth, height, width] = problem.extent;
  const float bias = problem.bias == nullptr ? 0 : *problem.bias;
  const auto* residual = static_cast<const __half*>(problem.residual);
  // Half a warp has lines that are four apart, which lie in different banks.
  const int thread = threadIdx.x - kProducers;
  const int y = thread / 16 + thread / kPatch % 2 * 4;
  const int x = thread % kPatch;
  TileScheduler scheduler(problem, blockIdx.x, gridDim.x);
  int stage = 0;
  for (WorkTile tile; scheduler.Next(tile);) {
    // Of plane z and the two after it.
    float sums[3] = {};
    bool live = false;
    for (int z = tile.z_begin - 2; z < tile.z_end; ++z, stage ^= 1) {
      if (z == tile.z_begin || (z > tile.z_begin && StartsBrick(problem.mask, z))) {
        live = IsLive(problem, tile.item, z, tile.y + y, tile.x + x);
      }
      sums[0] = sums[1];
      sums[1] = sums[2];
      sums[2] = bias;
      ptx::bar_sync<kThreads, 1>();
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int from = (y + tap / 3) * kHalo + x + tap % 3;
        const float2 first_two = shared.results[stage][tap][from];
        const float2& third = shared.results[stage][kTaps + tap / 2][from];
        sums[2] += first_two.x;
        sums[1] += first_two.y;
        sums[0] += tap % 2 == 0 ? third.x : third.y;
      }
      if (!live) continue;
      const int voxel = ((tile.item * depth + z) * height + tile.y + y) * width + tile.x + x;
      static_cast<__half*>(problem.y)[voxel] =
          sums[0] + (residual == nullptr ? 0 : __half2float(residual[voxel]));
    }
  }
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    Sm80HeadKernel(const __grid_constant__ ConvolutionProblem problem) {
  auto& shared = *reinterpret_cast<HeadShared*>(gpu::DynamicShared());
  if (gpu::WarpIndex() < kProducerWarps) {
    Produce(problem, shared);
  } else {
    Consume(problem, shared);
  }
}

}  // namespace

Status Sm80Head(const ConvolutionProblem& problem, cudaStream_t stream) {
  const int blocks = kBlocksPerSm * gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount);
  gpu::Launch(Sm80HeadKernel, {dim3(blocks), kThreads, sizeof(HeadShared)}, stream, problem);
  return gpu::LaunchStatus("convolution");
}

}  // namespace stillvox::kernels::convolution
