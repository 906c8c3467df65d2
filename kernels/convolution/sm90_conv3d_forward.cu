// The 3x3x3 convolution on sm90, as an implicit GEMM with the norm and SiLU fused into its loads.
//
// Tiling. Blocks are persistent, and each keeps the weights of one N tile of output channels. Its
// four warpgroups work independently, each stepping along z through a stack of 8x8 patches (M =
// 64). A plane's 10x10 halo is loaded and normalised once, and the nine taps in the plane are the
// same A operand at nine addresses. The three z taps lie side by side along N (N = 3 * kTileN), so
// one plane is read once for the three output planes that it adds to.
//
// Pipeline. While the wgmmas read plane z from shared memory, plane z + 1 is normalised in
// registers, and then plane z + 2 is requested. There is no producer warp: while one warpgroup
// loads and stores, the others keep the tensor cores busy.
//
// Shared memory. The weights, as unswizzled core matrices; then for each warpgroup one stage for a
// halo, the norm's coefficients, and a patch of the residual.
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/convolution/passes.h"
#include "kernels/convolution/sm90_prologue_epilogue.cuh"
#include "kernels/ptx/compiler_fence.cuh"
#include "kernels/ptx/cp_async.cuh"
#include "kernels/ptx/ld_st.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/sync.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace stillvox::kernels::convolution {
namespace {

constexpr int kWarpgroups = 4;
constexpr int kHalo = kPatch + 2;
constexpr int kHaloVoxels = kHalo * kHalo;

template <int kIn, int kTileN>
struct Conv3dLayout {
  static constexpr int kVectorChannels = kIn < 8 ? kIn : 8;
  static constexpr int kVectors = kIn / kVectorChannels;  // Of a voxel.
  static constexpr int kKStepBytes = 3 * kTileN * kMmaK * 2;
  static constexpr int kWeightBytes = KStepsOf(kIn) * kKStepBytes;
  // A stage is (vector, voxel): a slab of the halo's voxels for each 16-byte vector of channels.
  // The padding puts the vectors that eight lanes store in different banks.
  static constexpr int kSlabBytes = kHaloVoxels * 16 + (kVectors == 4 ? 32 : 16);
  static constexpr int kStageBytes = CeilDiv(kVectors * kSlabBytes, 128) * 128;
  // After the weights each warpgroup has its stage, its norm and its residuals.
  static constexpr int kResidualStart = kStageBytes + 128 * sizeof(Affine);
  static constexpr int kWarpgroupBytes = kResidualStart + kPatch * kPatch * kTileN * 2;
  static constexpr int kSharedBytes = kWeightBytes + kWarpgroups * kWarpgroupBytes;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Moves a thread's part of a halo from global memory, through registers, to shared memory. That
// part is the same vector of channels in several voxels.
template <int kIn, int kTileN>
class HaloLoader {
  using Layout = Conv3dLayout<kIn, kTileN>;
  static constexpr int kChannels = Layout::kVectorChannels;
  static constexpr int kStride = gpu::kWarpgroupThreads / Layout::kVectors;
  static constexpr int kCount = CeilDiv(kHaloVoxels, kStride);

 public:
  __device__ __forceinline__ explicit HaloLoader(const ConvolutionProblem& problem)
      : problem_(problem) {}

  __device__ __forceinline__ bool HasNorm() const {
    return kIn >= 32 && problem_.norm.moments != nullptr;
  }

  // `table` is halved, which is the form that the SiLU needs.
  __device__ __forceinline__ void LoadNorm(const Affine* table) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) norm_[c] = table[vector() * kChannels + c];
  }

  __device__ __forceinline__ void LoadGlobal(const WorkTile& tile, int z, bool first) {
    const auto [depth, height, width] = problem_.extent;
    // Offsets are cheap to recompute from this. Without the fence they would be hoisted into
    // registers.
    unsigned first_voxel = voxel(0);
    ptx::fence_operand(first_voxel);
    const auto line_of = [&](int i) {
      return (first_voxel + i * kStride) * CeilDiv(2048, kHalo) >> 11;
    };
    if (first || StartsBrick(problem_.mask, z)) {
      live_ = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int y = line_of(i);
        const int x = first_voxel + i * kStride - y * kHalo;
        live_ |= int{y < kHalo && IsLive(problem_, tile.item, z, tile.y - 1 + y, tile.x - 1 + x)}
                 << i;
      }
    }
    const int start =
        ((tile.item * depth + z) * height + tile.y - 1) * width + tile.x - 1 + first_voxel;
    const __half* source =
        static_cast<const __half*>(problem_.x) + int64_t{start} * kIn + vector() * kChannels;
    const int gap = (width - kHalo) * kIn;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const __half* address =
          source + int64_t{gap} * static_cast<int>(line_of(i)) + i * kStride * kIn;
      vectors_[i] = LoadVector<kChannels>(address, live_ >> i & 1);
      // The MMAs of a first or last layer are too short to hide the latency of DRAM.
      if ((kIn == 4 || kTileN == 8) && (live_ >> i & 1) != 0 &&
          z + 2 < min(depth, tile.z_end + 1)) {
        ptx::prefetch_global_l2(address + 2 * height * width * kIn);
      }
    }
  }

  __device__ __forceinline__ void Activate() {
    if (!HasNorm()) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((live_ >> i & 1) == 0) continue;
#pragma unroll
      for (int p = 0; p < kChannels / 2; ++p) {
        const float2 pair = vectors_[i].Pair(p);
        vectors_[i].pairs[p] =
            ptx::cvt_rn_x2<__half>(Silu(pair.x, norm_[2 * p]), Silu(pair.y, norm_[2 * p + 1]));
      }
    }
  }

  __device__ __forceinline__ void StoreShared(char* stage) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      auto* target = reinterpret_cast<HalfVector<kChannels>*>(
          stage + vector() * Layout::kSlabBytes + 16 * voxel(i));
      if (voxel(i) < kHaloVoxels) *target = vectors_[i];
      // With four channels, a voxel also fills the second half of the previous voxel's 16 bytes.
      if (kIn == 4 && voxel(i) > 0 && voxel(i) <= kHaloVoxels) target[-1] = vectors_[i];
    }
    ptx::fence_proxy_async();
  }

 private:
  __device__ __forceinline__ static int vector() { return threadIdx.x % Layout::kVectors; }
  __device__ __forceinline__ static unsigned voxel(int i) {
    return threadIdx.x % gpu::kWarpgroupThreads / Layout::kVectors + i * kStride;
  }

  // silu(2h) = h + h tanh(h) takes one SFU instruction where the usual form takes two. Its error is
  // less than that of rounding the argument to float16.
  __device__ __forceinline__ static float Silu(float value, const Affine& halved) {
    const float half = fmaf(halved.gain, value, halved.offset);
    return fmaf(half, ptx::tanh_approx(half), half);
  }

  const ConvolutionProblem& problem_;
  HalfVector<kChannels> vectors_[kCount];
  Affine norm_[kChannels];
  int live_;
};

// A thread's accumulators for three consecutive output planes, and their epilogue.
template <int kTileN>
class OutputPlanes {
  static constexpr int kChannels = kTileN / 4;
  static constexpr int kPerPlane = kTileN / 2;
  // An N tile of 8 is the padding of a single output channel.
  static constexpr bool kSingle = kTileN == 8;
  static constexpr int kStored = kSingle ? 4 : kChannels;

 public:
  __device__ __forceinline__ OutputPlanes(const ConvolutionProblem& problem, int n_tile,
                                          char* residuals)
      : problem_(problem),
        n_tile_(n_tile),
        slots_(reinterpret_cast<HalfVector<kStored>*>(residuals) +
               threadIdx.x % gpu::kWarpgroupThreads) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      bias_[c] = problem.bias == nullptr ? 0 : problem.bias[kSingle ? 0 : channel() + c];
    }
  }

  __device__ __forceinline__ void Start() {
#pragma unroll
    for (int i = 0; i < 3; ++i) Advance();
  }

  // Drops the earliest plane and begins a new one.
  __device__ __forceinline__ void Advance() {
    // ptxas would fold ordinary moves into the last wgmma, and then serialise all the wgmmas.
#pragma unroll
    for (int i = 0; i < 2 * kPerPlane; ++i) acc[i] = __fadd_rn(acc[i + kPerPlane], 0);
#pragma unroll
    for (int i = 0; i < kPerPlane; ++i)
      acc[2 * kPerPlane + AccumIndex(i % 2, i / 2)] = bias_[i / 2];
  }

  // Says that the earliest plane is `z`, and starts to load its residual.
  __device__ __forceinline__ void PrepareStore(const WorkTile& tile, int z) {
    const auto [depth, height, width] = problem_.extent;
    const int y = tile.y + AccumCoordinate::y();
    const int x = tile.x + AccumCoordinate::x();
    voxel_ = ((tile.item * depth + z) * height + y) * width + x;
    if (z < tile.z_begin) {
      live_ = 0;
    } else if (z == tile.z_begin || StartsBrick(problem_.mask, z)) {
      live_ = IsLive(problem_, tile.item, z, y, x) | IsLive(problem_, tile.item, z, y + 1, x) << 1;
    }
    if (!kSingle && problem_.residual != nullptr) FetchResidual();
  }

  __device__ __forceinline__ void Store() {
    auto* y = static_cast<__half*>(problem_.y);
    const auto* residual = static_cast<const __half*>(problem_.residual);
    if constexpr (kSingle) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if ((live_ >> h & 1) == 0 || AccumCoordinate::quarter() != 0) continue;
        y[At(h)] = acc[AccumIndex(h, 0)] + (residual ? __half2float(residual[At(h)]) : 0);
      }
    } else {
      if (residual != nullptr) {
        ptx::cp_async_wait_group();
#pragma unroll
        for (int h = 0; h < 2; ++h) AddResidual(acc, h, slots_[h * gpu::kWarpgroupThreads]);
      }
      float partial[kChannels / 2] = {};
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if (live_ >> h & 1) StoreVoxel<kChannels>(acc, h, y + At(h), partial);
      }
      stored_ += __popc(live_);
      moments_.Add(partial);
    }
  }

  __device__ __forceinline__ void FlushMoments(int item) {
    if (kSingle || problem_.moments == nullptr || item < 0) return;
    moments_.Flush(
        problem_.moments + (item * problem_.shape.out + n_tile_ * kTileN) / kMomentChannels,
        stored_);
    stored_ = 0;
  }

  float acc[3 * kPerPlane] = {};

 private:
  // With cp.async, because a load into registers would share the halo's scoreboard, and a wait for
  // either would wait for both.
  __device__ __forceinline__ void FetchResidual() const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if ((live_ >> h & 1) == 0) continue;
      const __half* source = static_cast<const __half*>(problem_.residual) + At(h);
      if constexpr (kStored == 8) {
        ptx::cp_async_cg_16(slots_ + h * gpu::kWarpgroupThreads, source, true);
      } else {
        ptx::cp_async_ca_8(slots_ + h * gpu::kWarpgroupThreads, source);
      }
    }
    ptx::cp_async_commit_group();
  }

  __device__ __forceinline__ int channel() const {
    return n_tile_ * kTileN + AccumCoordinate::quarter() * kChannels;
  }

  __device__ __forceinline__ int64_t At(int h) const {
    return int64_t{voxel_ + h * problem_.extent[2]} * problem_.shape.out + channel();
  }

  const ConvolutionProblem& problem_;
  const int n_tile_;
  HalfVector<kStored>* const slots_;
  float bias_[kChannels];
  int voxel_;
  int live_;
  MomentSums<kStored> moments_;
  int stored_ = 0;
};

template <int kIn, int kTileN>
__device__ __forceinline__ void IssuePlaneMmas(float (&acc)[3 * kTileN / 2], const char* stage,
                                               const char* weights) {
  using Layout = Conv3dLayout<kIn, kTileN>;
  // With four channels, K is four voxels along x, of which the last has weights of zero.
  const auto halo =
      ptx::MatrixDescriptor::Make(stage, kIn == 4 ? 32 : Layout::kSlabBytes, kHalo * 16);
  const auto taps = ptx::MatrixDescriptor::Make(weights, Layout::kKStepBytes / 2, 128);
  ptx::fence_operands_and_memory(acc);
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < KStepsOf(kIn); ++i) {
    constexpr int kSteps = CeilDiv(kIn, kMmaK);
    const int tap = kIn == 4 ? 3 * i : i / kSteps;
    ptx::wgmma_m64k16_ss<3 * kTileN>(
        acc, halo.Advanced(i % kSteps * 2 * Layout::kSlabBytes + (tap / 3 * kHalo + tap % 3) * 16),
        taps.Advanced(i * Layout::kKStepBytes));
  }
  ptx::wgmma_commit_group();
}

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <int kIn, int kTileN>
__global__ void __launch_bounds__(kWarpgroups* gpu::kWarpgroupThreads, 1)
    Sm90Conv3dKernel(const __grid_constant__ ConvolutionProblem problem, int n_tiles) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Layout = Conv3dLayout<kIn, kTileN>;
  const int warpgroup = gpu::WarpgroupIndex();
  const int n_tile = blockIdx.x % n_tiles;
  char* const weights = gpu::DynamicShared();
  char* const stage = weights + Layout::kWeightBytes + warpgroup * Layout::kWarpgroupBytes;
  auto* const norm = reinterpret_cast<Affine*>(stage + Layout::kStageBytes);

  StartWeightCopy(weights, static_cast<const char*>(problem.weight) + n_tile * Layout::kWeightBytes,
                  Layout::kWeightBytes);
  TileScheduler scheduler(problem, blockIdx.x / n_tiles * kWarpgroups + warpgroup,
                          gridDim.x / n_tiles * kWarpgroups);
  HaloLoader<kIn, kTileN> halo(problem);
  OutputPlanes<kTileN> planes(problem, n_tile, stage + Layout::kResidualStart);
  FinishWeightCopy();

  int item = -1;
  for (WorkTile tile; scheduler.Next(tile);) {
    const int first = max(tile.z_begin - 1, 0);
    const int last = min(tile.z_end, problem.extent[0] - 1);
    halo.LoadGlobal(tile, first, true);
    if (tile.item != item) {
      planes.FlushMoments(item);
      item = tile.item;
      if (halo.HasNorm()) {
        FillNorm(problem, kIn, item, 0.5F, warpgroup, norm);
        halo.LoadNorm(norm);
      }
    }
    planes.Start();
    halo.Activate();
    halo.StoreShared(stage);
    if (first < last) halo.LoadGlobal(tile, first + 1, false);

#pragma unroll 1
    for (int z = first; z <= last; ++z) {
      // Plane z is in the stage, and plane z + 1 is on its way to the registers.
      planes.PrepareStore(tile, z - 1);
      gpu::SyncWarpgroup(warpgroup);
      IssuePlaneMmas<kIn, kTileN>(planes.acc, stage, weights);
      if (z < last) halo.Activate();
      ptx::wgmma_wait_group();
      ptx::fence_operands_and_memory(planes.acc);
      gpu::SyncWarpgroup(warpgroup);
      if (z < last) halo.StoreShared(stage);
      if (z + 1 < last) halo.LoadGlobal(tile, z + 2, false);
      planes.Store();
      planes.Advance();
    }
    if (last < tile.z_end) {
      planes.PrepareStore(tile, last);
      planes.Store();
    }
  }
  planes.FlushMoments(item);
#endif
}

template <int kIn, int kTileN>
void LaunchConv3d(const ConvolutionProblem& problem, cudaStream_t stream) {
  using Layout = Conv3dLayout<kIn, kTileN>;
  static_assert(kTileN == TileNOf({.in = kIn, .out = kTileN == 8 ? 1 : 32}));
  const int n_tiles = CeilDiv(problem.shape.out, kTileN);
  const int blocks_per_n_tile =
      std::max(gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount) / n_tiles, 1);
  gpu::Launch(Sm90Conv3dKernel<kIn, kTileN>,
              {dim3(blocks_per_n_tile * n_tiles), kWarpgroups * gpu::kWarpgroupThreads,
               Layout::kSharedBytes},
              stream, problem, n_tiles);
}

}  // namespace

Status Sm90Conv3d(const ConvolutionProblem& problem, cudaStream_t stream) {
  const int in = problem.shape.in;
  const auto launch = problem.shape.out == 1 ? LaunchConv3d<32, 8>
                      : in == 4              ? LaunchConv3d<4, 32>
                      : in == 32             ? LaunchConv3d<32, 32>
                      : in == 64             ? LaunchConv3d<64, 32>
                                             : LaunchConv3d<128, 16>;
  launch(problem, stream);
  return gpu::LaunchStatus("convolution");
}

}  // namespace stillvox::kernels::convolution
