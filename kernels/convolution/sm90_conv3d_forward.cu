// The 3x3x3 convolution on sm90, as an implicit GEMM in float16 or FP8 with the norm and SiLU fused
// into its loads.
//
// Tiling. Blocks are persistent, and each keeps the weights of one N tile of output channels. Its
// warpgroups work independently, each stepping along z through a stack of 8x8 patches (M = 64). A
// plane's 10x10 halo is normalised once, and the nine taps in the plane are the same A operand at
// nine addresses. The three z taps lie side by side along N (N = 3 * kTileN), so one plane is read
// once for the three output planes that it adds to.
//
// Pipeline. TMA fills each warpgroup's ring of slots some planes ahead. Step z multiplies plane
// z - 1, activates the halo of plane z from its slot into a stage, and stores output plane z - 2,
// whose residual came in the same slot. There is no producer warp: while one warpgroup activates
// and stores, the others keep the tensor cores busy.
//
// Shared memory. The weights, as unswizzled core matrices; then for each warpgroup its slots, its
// stages, the norm's coefficients, and an mbarrier for each slot.
#include "kernels/attention/dependent_launch.cuh"
#include "kernels/convolution/passes.h"
#include "kernels/convolution/sm90_output_planes.cuh"
#include "kernels/convolution/sm90_tensor_map.cuh"
#include "kernels/ptx/compiler_fence.cuh"
#include "kernels/ptx/math_f16x2.cuh"
#include "kernels/ptx/wgmma_n96.cuh"

namespace stillvox::kernels::convolution {
namespace {

constexpr int kHalo = kPatch + 2;
constexpr int kHaloVoxels = kHalo * kHalo;

struct Pipeline {
  int warpgroups;
  int slots;
  // With two, a warpgroup activates the next plane during its own wgmmas.
  int stages;
};

// The fastest on an H200 of those that fit in shared memory.
constexpr Pipeline PipelineOf(int in, int out, bool fp8) {
  if (out == 1) return {8, 2, 1};
  if (in == 32) return fp8 ? Pipeline{5, 2, 2} : Pipeline{4, 2, 2};
  if (in == 64) return {4, 1, fp8 ? 2 : 1};
  return {2, 1, fp8 ? 2 : 1};
}

// `kOut` is 1, or 32 for any width.
template <int kInputs, int kOut, bool kIsFp8>
struct Conv3dTraits {
  static constexpr int kIn = kInputs;
  static constexpr bool kFp8 = kIsFp8;
  static constexpr int kTileN = kFp8 ? kFp8TileN : TileNOf({.in = kIn, .out = kOut});
  static constexpr int kWarpgroups = PipelineOf(kIn, kOut, kFp8).warpgroups;
  static constexpr int kSlots = PipelineOf(kIn, kOut, kFp8).slots;
  static constexpr int kStages = PipelineOf(kIn, kOut, kFp8).stages;

  // A stage has a slab of the halo's voxels for each 16 bytes of channels, and a K step reads two.
  // The padding puts the slabs that neighbouring lanes store to in different banks.
  static constexpr int kSlabs = kIn / (kFp8 ? 16 : 8);
  static constexpr int kSlabBytes = kHaloVoxels * 16 + (kSlabs == 2 ? 0 : kSlabs == 4 ? 32 : 16);
  static constexpr int kStageBytes = CeilDiv(kSlabs * kSlabBytes, 128) * 128;
  static constexpr int kKSteps = 9 * kSlabs / 2;
  static constexpr int kKStepBytes = 3 * kTileN * 32;
  static constexpr int kWeightBytes = kKSteps * kKStepBytes;

  static constexpr int kHaloBytes = kHaloVoxels * kIn * 2;
  static constexpr int kResidualBytes = kOut == 1 ? 0 : kPatch * kPatch * kTileN * 2;
  static constexpr int kSlotBytes = kHaloBytes + kResidualBytes;

  // Within a warpgroup's part.
  static constexpr int kStageStart = kSlots * kSlotBytes;
  static constexpr int kNormStart = kStageStart + kStages * kStageBytes;
  static constexpr int kBarrierStart = kNormStart + kIn * sizeof(Affine);
  static constexpr int kWarpgroupBytes = kBarrierStart + 128;
  static constexpr int kSharedBytes = kWeightBytes + kWarpgroups * kWarpgroupBytes;
  static_assert(kSharedBytes <= 227 * 1024);
};

struct Conv3dMaps {
  SquareMap x;
  SquareMap residual;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A work tile, and the input planes that it reads.
struct Steps : WorkTile {
  int first;
  int last;
};

// A warpgroup's slots. A tile's steps take them in turn, from `first` to `z_end + 1`.
template <typename Traits>
class SlotRing {
 public:
  // A block-wide barrier must follow.
  __device__ __forceinline__ SlotRing(const ConvolutionProblem& problem, const Conv3dMaps& maps,
                                      const char* memory, int n_tile, bool loads)
      : problem_(problem), maps_(maps), memory_(memory), n_tile_(n_tile), loads_(loads) {
    if (!loads || !ptx::elect_sync()) return;
    for (int slot = 0; slot < Traits::kSlots; ++slot) ptx::mbarrier_init(Barrier(slot), 1);
  }

  // Every thread must have finished with the previous tile's slots.
  __device__ __forceinline__ void Start(const Steps& tile) const {
#pragma unroll 1
    for (int i = 0; i < Traits::kSlots; ++i) {
      StartLoad(tile, tile.first + i, (slot_ + i) % Traits::kSlots);
    }
  }

  __device__ __forceinline__ const char* Wait() const {
    ptx::mbarrier_wait_parity(Barrier(slot_), phase_);
    return memory_ + slot_ * Traits::kSlotBytes;
  }

  // Ends step `z`, whose slot every thread must have finished with.
  __device__ __forceinline__ void Release(const Steps& tile, int z) {
    StartLoad(tile, z + Traits::kSlots, slot_);
    if (++slot_ < Traits::kSlots) return;
    slot_ = 0;
    phase_ ^= 1;
  }

 private:
  __device__ __forceinline__ uint32_t Barrier(int slot) const {
    return ptx::cvta_to_shared(memory_) + Traits::kBarrierStart + 8 * slot;
  }

  __device__ __forceinline__ void StartLoad(const Steps& tile, int z, int slot) const {
    if (!loads_ || z > tile.z_end + 1 || !ptx::elect_sync()) return;
    const bool has_halo = z <= tile.last;
    const bool has_residual =
        Traits::kResidualBytes > 0 && problem_.residual != nullptr && z - 2 >= tile.z_begin;
    const uint32_t target = ptx::cvta_to_shared(memory_) + slot * Traits::kSlotBytes;
    const int plane = tile.item * problem_.extent[0] + z;
    ptx::mbarrier_arrive_expect_tx(
        Barrier(slot), has_halo * Traits::kHaloBytes + has_residual * Traits::kResidualBytes);
    if (has_halo) maps_.x.StartLoad(target, plane, tile.y - 1, tile.x - 1, 0, Barrier(slot));
    if (has_residual) {
      maps_.residual.StartLoad(target + Traits::kHaloBytes, plane - 2, tile.y, tile.x,
                               n_tile_ * Traits::kTileN, Barrier(slot));
    }
  }

  const ConvolutionProblem& problem_;
  const Conv3dMaps& maps_;
  const char* const memory_;
  const int n_tile_;
  // True in one warp.
  const bool loads_;
  int slot_ = 0;
  int phase_ = 0;
};

// The norm and SiLU of eight channels, rounded to the MMA's type. Both forms are given half the
// norm, as ActivatePair is.
template <bool kFp8>
class Activation {
 public:
  using Result = uint4;

  __device__ __forceinline__ void Load(const Affine* halved) {
#pragma unroll
    for (int c = 0; c < 8; ++c) norm_[c] = halved[c];
  }

  __device__ __forceinline__ uint32_t Apply(uint32_t pair, int p) const {
    return ActivatePair(pair, norm_ + 2 * p);
  }

  __device__ __forceinline__ static Result Round(uint4 pairs) { return pairs; }

 private:
  Affine norm_[8];
};

// The result keeps four bits, so float16 arithmetic is enough.
template <>
class Activation<true> {
 public:
  using Result = uint2;

  __device__ __forceinline__ void Load(const Affine* halved) {
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      gain_[p] = Finite(halved[2 * p].gain, halved[2 * p + 1].gain);
      offset_[p] = Finite(halved[2 * p].offset, halved[2 * p + 1].offset);
    }
  }

  __device__ __forceinline__ uint32_t Apply(uint32_t pair, int p) const {
    // Minus infinity would give NaN, and plus infinity saturates.
    const __half2 half =
        __hmax2_nan(__hfma2(gain_[p], reinterpret_cast<const __half2&>(pair), offset_[p]),
                    __float2half2_rn(-16));
    const __half2 silu = __hfma2(half, ptx::tanh_approx_f16x2(half), half);
    return reinterpret_cast<const uint32_t&>(silu);
  }

  __device__ __forceinline__ static Result Round(uint4 pairs) {
    return {ptx::cvt_rn_satfinite_e4m3x4(pairs.x, pairs.y),
            ptx::cvt_rn_satfinite_e4m3x4(pairs.z, pairs.w)};
  }

 private:
  __device__ __forceinline__ static __half2 Finite(float low, float high) {
    const __half2 largest = __float2half2_rn(65504);
    return __hmin2_nan(__hmax2_nan(__floats2half2_rn(low, high), __hneg2(largest)), largest);
  }

  __half2 gain_[4];
  __half2 offset_[4];
};

// Moves a thread's part of a halo from a slot to a stage. That part is the same vector of eight
// channels in several voxels.
template <typename Traits>
class HaloActivator {
  using Result = typename Activation<Traits::kFp8>::Result;
  static constexpr int kVectors = Traits::kIn / 8;  // Of a voxel.
  static constexpr int kStride = gpu::kWarpgroupThreads / kVectors;
  static constexpr int kCount = CeilDiv(kHaloVoxels, kStride);

 public:
  __device__ __forceinline__ HaloActivator(const ConvolutionProblem& problem, unsigned thread)
      : problem_(problem), thread_(thread) {}

  __device__ __forceinline__ void LoadNorm(const Affine* halved) {
    activation_.Load(halved + thread_ % kVectors * 8);
  }

  __device__ __forceinline__ void FindLive(const WorkTile& tile, int z) {
    live_ = 0;
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) {
      const int y = tile.y - 1 + voxel(i) / kHalo;
      live_ |= int{IsLive(problem_, tile.item, z, y, tile.x - 1 + voxel(i) % kHalo)} << i;
    }
  }

  __device__ __forceinline__ void Move(const char* slot, char* stage) const {
    const unsigned byte = thread_ % kVectors * sizeof(Result);
    char* target = stage + byte / 16 * Traits::kSlabBytes + byte % 16 + 16 * voxel(0);
    const uint4* source = reinterpret_cast<const uint4*>(slot) + thread_;
    if (problem_.norm.moments != nullptr) {
      MoveAll<true>(source, target);
    } else {
      MoveAll<false>(source, target);
    }
    ptx::fence_proxy_async();
  }

 private:
  __device__ __forceinline__ unsigned voxel(int i) const {
    return thread_ / kVectors + i * kStride;
  }

  template <bool kNorm>
  __device__ __forceinline__ void MoveAll(const uint4* source, char* target) const {
    // The compiler cannot move a load over a store that may alias it.
    uint4 vectors[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i + 1 < kCount || voxel(i) < kHaloVoxels) vectors[i] = source[i * gpu::kWarpgroupThreads];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i + 1 == kCount && voxel(i) >= kHaloVoxels) break;
      uint4 pairs = vectors[i];
      if (kNorm) {
        pairs = {activation_.Apply(pairs.x, 0), activation_.Apply(pairs.y, 1),
                 activation_.Apply(pairs.z, 2), activation_.Apply(pairs.w, 3)};
      }
      const Result result = activation_.Round(pairs);
      *reinterpret_cast<Result*>(target + 16 * i * kStride) = live_ >> i & 1 ? result : Result{};
    }
  }

  const ConvolutionProblem& problem_;
  const unsigned thread_;
  Activation<Traits::kFp8> activation_;
  int live_;
};

template <typename Traits>
__device__ __forceinline__ void IssuePlaneMmas(float (&acc)[3 * Traits::kTileN / 2],
                                               const char* stage) {
  const auto halo = ptx::MatrixDescriptor::Make(stage, Traits::kSlabBytes, kHalo * 16);
  const auto taps = ptx::MatrixDescriptor::Make(gpu::DynamicShared(), Traits::kKStepBytes / 2, 128);
  ptx::fence_operands_and_memory(acc);
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < Traits::kKSteps; ++i) {
    constexpr int kPerTap = Traits::kSlabs / 2;
    const int tap = i / kPerTap;
    const uint64_t a =
        halo.Advanced(i % kPerTap * 2 * Traits::kSlabBytes + (tap / 3 * kHalo + tap % 3) * 16);
    const uint64_t b = taps.Advanced(i * Traits::kKStepBytes);
    if constexpr (Traits::kFp8) {
      ptx::wgmma_m64n96k32_e4m3_ss(acc, a, b);
    } else {
      ptx::wgmma_m64k16_ss<3 * Traits::kTileN>(acc, a, b);
    }
  }
  ptx::wgmma_commit_group();
}

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <typename Traits>
__global__ void __launch_bounds__(Traits::kWarpgroups* gpu::kWarpgroupThreads, 1)
    Sm90Conv3dKernel(const __grid_constant__ ConvolutionProblem problem,
                     const __grid_constant__ Conv3dMaps maps, int n_tiles) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  ptx::griddepcontrol_launch_dependents();
  const int warpgroup = gpu::WarpgroupIndex();
  const int n_tile = blockIdx.x % n_tiles;
  const auto* weights = static_cast<const char*>(problem.weight);
  char* const memory =
      gpu::DynamicShared() + Traits::kWeightBytes + warpgroup * Traits::kWarpgroupBytes;
  auto* const norm = reinterpret_cast<Affine*>(memory + Traits::kNormStart);
  // One warp activates an extra vector and another starts the loads. They differ between the
  // warpgroups, so that the four warp schedulers get the same work.
  const unsigned thread = (threadIdx.x + 32 * warpgroup) % gpu::kWarpgroupThreads;

  StartWeightCopy(gpu::DynamicShared(), weights + n_tile * Traits::kWeightBytes,
                  Traits::kWeightBytes);
  TileScheduler scheduler(problem, blockIdx.x / n_tiles * Traits::kWarpgroups + warpgroup,
                          gridDim.x / n_tiles * Traits::kWarpgroups);
  SlotRing<Traits> ring(problem, maps, memory, n_tile, gpu::Uniform(thread / 32) == 3);
  HaloActivator<Traits> halo(problem, thread);
  OutputPlanes<Traits::kTileN, Traits::kFp8> planes(
      problem, n_tile,
      Traits::kFp8 ? *reinterpret_cast<const float*>(weights + Fp8ScaleStart(problem.shape)) : 1);
  FinishWeightCopy();
  ptx::griddepcontrol_wait();

  const auto stage_of = [&](int z) {
    return memory + Traits::kStageStart + (z & (Traits::kStages - 1)) * Traits::kStageBytes;
  };
  const auto end_step = [&](const Steps& tile, int z) {
    gpu::SyncWarpgroup(warpgroup);
    ring.Release(tile, z);
  };
  int item = -1;
  for (Steps tile; scheduler.Next(tile);) {
    tile.first = max(tile.z_begin - 1, 0);
    tile.last = min(tile.z_end, problem.extent[0] - 1);
    ring.Start(tile);
    if (tile.item != item) {
      planes.FlushMoments(item);
      item = tile.item;
      if (problem.norm.moments != nullptr) {
        FillNorm(problem, Traits::kIn, item, 0.5F, warpgroup, norm);
        halo.LoadNorm(norm);
      }
    }
    planes.Start(tile);
    halo.FindLive(tile, tile.first);
    halo.Move(ring.Wait(), stage_of(tile.first));
    end_step(tile, tile.first);

#pragma unroll 1
    for (int z = tile.first + 1; z <= tile.last + 1; ++z) {
      if (z <= tile.last && StartsBrick(problem.mask, z)) halo.FindLive(tile, z);
      IssuePlaneMmas<Traits>(planes.acc, stage_of(z - 1));
      const char* slot = ring.Wait();
      if (Traits::kStages == 2 && z <= tile.last) halo.Move(slot, stage_of(z));
      ptx::wgmma_wait_group();
      ptx::fence_operands_and_memory(planes.acc);
      if (Traits::kStages == 1 && z <= tile.last) {
        gpu::SyncWarpgroup(warpgroup);
        halo.Move(slot, stage_of(z));
      }
      if (z - 2 >= tile.z_begin)
        planes.template Store<true>(tile, z - 2, slot + Traits::kHaloBytes);
      planes.Advance();
      end_step(tile, z);
    }
    if (tile.last < tile.z_end) {
      planes.template Store<true>(tile, tile.last, ring.Wait() + Traits::kHaloBytes);
      end_step(tile, tile.z_end + 1);
    }
  }
  planes.FlushMoments(item);
#endif
}

template <int kIn, int kOut, bool kFp8>
Status LaunchConv3d(const ConvolutionProblem& problem, cudaStream_t stream) {
  using Traits = Conv3dTraits<kIn, kOut, kFp8>;
  Conv3dMaps maps;
  if (Status status = maps.x.Encode(problem, problem.x, kIn, kIn, kHalo); !status.ok()) {
    return status;
  }
  if (Traits::kResidualBytes > 0 && problem.residual != nullptr) {
    Status status =
        maps.residual.Encode(problem, problem.residual, problem.shape.out, Traits::kTileN, kPatch);
    if (!status.ok()) return status;
  }
  const int n_tiles = CeilDiv(problem.shape.out, Traits::kTileN);
  attention::LaunchDependentIf(
      problem.starts_early, Sm90Conv3dKernel<Traits>,
      {BlocksFor(n_tiles), Traits::kWarpgroups * gpu::kWarpgroupThreads, Traits::kSharedBytes},
      stream, problem, maps, n_tiles);
  return gpu::LaunchStatus("convolution");
}

template <bool kFp8>
Status LaunchWide(const ConvolutionProblem& problem, cudaStream_t stream) {
  if (problem.shape.in == 32) return LaunchConv3d<32, 32, kFp8>(problem, stream);
  if (problem.shape.in == 64) return LaunchConv3d<64, 32, kFp8>(problem, stream);
  return LaunchConv3d<128, 32, kFp8>(problem, stream);
}

}  // namespace

Status Sm90Conv3d(const ConvolutionProblem& problem, cudaStream_t stream) {
  if (problem.shape.in == 4) return Sm90Stem(problem, stream);
  if (problem.shape.out == 1) return LaunchConv3d<32, 1, false>(problem, stream);
  return problem.fp8 ? LaunchWide<true>(problem, stream) : LaunchWide<false>(problem, stream);
}

}  // namespace stillvox::kernels::convolution
