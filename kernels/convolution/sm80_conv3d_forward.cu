// The 3x3x3 convolution on sm80, as an implicit GEMM with the norm and SiLU fused into its loads.
//
// Tiling. Blocks are persistent, and each computes one N tile of 32 output channels. Each of its
// two warpgroups takes the 8x8 patches of up to eight planes at a time, two lines to a warp (M =
// 16), and works through their input channels in K steps of 16. A fragment of the halo is loaded
// once for the three z taps that read it.
//
// Pipeline. For each K step, cp.async loads the 10x10x10 halo, and the threads normalise it in
// place. The weights of a layer need not fit: they stream through a ring, a stage for each y and x
// tap. The warpgroups take turns at the tensor cores, as in CUTLASS's ping-pong kernels, so that
// one's MMAs hide the other's loads and stores. A tile is stored while the next one's halo loads.
//
// Shared memory. Conv3dShared, which fits in the 99 KB of sm_86, sm_89 and sm_120.
#include <bit>

#include "kernels/common/fragment.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/convolution/passes.h"
#include "kernels/convolution/prologue_epilogue.cuh"
#include "kernels/ptx/cp_async.cuh"
#include "kernels/ptx/ld_st.cuh"
#include "kernels/ptx/mma.cuh"

namespace stillvox::kernels::convolution {
namespace {

constexpr int kThreads = gpu::kWarpgroupThreads;
constexpr int kWarpgroups = 2;
constexpr int kTileN = 32;
constexpr int kPlanes = 8;
constexpr int kHalo = kPatch + 2;
constexpr int kHaloPlane = kHalo * kHalo;
constexpr int kHaloVoxels = (kPlanes + 2) * kHaloPlane;
// Two threads share a voxel of the halo, and all load the same number of vectors.
constexpr int kVectorsPerThread = CeilDiv(kHaloVoxels, kThreads / 2);
constexpr int kPaddedVoxels = kVectorsPerThread * kThreads / 2;
constexpr int kStages = 3;

struct WarpgroupShared {
  // A K step of each voxel: see HaloIndex. With four channels, a vector is a voxel and the next.
  alignas(128) HalfVector<8> halo[2 * kPaddedVoxels];
  // Each is 8x8 matrices, as (z tap, eight columns, half of the K step).
  HalfVector<8> weights[kStages][3 * kTileN * 2];
  // Where each voxel of the halo is in x, or -1 if it is dead.
  int voxels[kPaddedVoxels + 4];
  // Halved, for ActivatePair.
  Affine norm[128];
};

struct Conv3dShared {
  WarpgroupShared warpgroups[kWarpgroups];
  alignas(16) float bias[kTileN];
  // 1 while a warpgroup has the turn at the tensor cores. It guards no data.
  int turn;
};

static_assert(sizeof(Conv3dShared) <= 99 * 1024);

// Within the warpgroup.
__device__ __forceinline__ unsigned Thread() { return threadIdx.x % kThreads; }

// cp.async fetches a 32-byte sector once only if its halves stay side by side. Swapping them in
// every other four voxels puts the eight rows of an ldmatrix in different banks.
__device__ __forceinline__ int HaloIndex(unsigned voxel, int half) {
  return 2 * voxel + (half ^ (voxel / 4 % 2));
}

// With four input channels a K step is four voxels along x, of which the last has weights of zero.
template <bool kFourChannelsIn>
struct Conv3dTraits {
  static constexpr bool kFourChannels = kFourChannelsIn;
  static constexpr int kXTaps = kFourChannels ? 1 : 3;
  static constexpr int kStagesPerKStep = 3 * kXTaps;
  // With four channels there are too few MMAs to hide anything.
  static constexpr bool kTakesTurns = !kFourChannels;
  // A turn ends early, because the other warpgroup needs time to start.
  static constexpr int kLastStageOfTurn = 7;
};

// How far apart things are in the packed weights, in bytes.
struct WeightStrides {
  explicit WeightStrides(const ConvolutionShape& shape) {
    const auto at = [&](int column) { return 2 * PackedIndex(shape, 0, column); };
    const int per_stage = shape.in == 4 ? 3 * shape.in : shape.in;
    const int last_stage = 9 * shape.in - per_stage;
    z_tap = at(9 * shape.in) - at(0);
    stage = at(per_stage) - at(0);
    k_step = at(kMmaK) - at(last_stage);
    restart = at(0) - at(last_stage + std::max(shape.in - kMmaK, 0));
  }

  int z_tap;
  int stage;
  // From the last stage of a K step to the first of the next, and from the very last to the first.
  int k_step;
  int restart;
  // The compiler does not know that it is.
  int zero = 0;
};

// Copies an N tile's weights into the ring, each stage in turn.
class WeightRing {
  static constexpr int kPerZTap = kTileN * 2;

 public:
  __device__ __forceinline__ WeightRing(const ConvolutionProblem& problem,
                                        const WeightStrides& strides, int n_tile,
                                        WarpgroupShared& shared)
      : strides_(strides), shared_(shared) {
    // The inverse of ColumnOfChannel.
    const int column = Thread() % kPerZTap / 16 * 8 + Thread() % 8;
    const int channel = column % 8 / 2 * (kTileN / 4) + column / 8 * 2 + column % 2;
    sources_[0] = static_cast<const char*>(problem.weight) +
                  (static_cast<int>(Thread() / kPerZTap) * strides.z_tap - strides.k_step +
                   2 * PackedIndex(problem.shape, n_tile * kTileN + channel, Thread() & 8));
    sources_[1] = sources_[0] + kThreads / kPerZTap * strides.z_tap;
  }

  // If stage 0 `restarts`, it is that of the first K step, and otherwise that of the next. The
  // copy seems to depend on `after`, so that it cannot be moved ahead of what computes that.
  __device__ __forceinline__ void StartCopy(int stage, bool restarts = false, int after = 0) {
    int step = stage > 0 ? strides_.stage : restarts ? strides_.restart : strides_.k_step;
    step |= after & strides_.zero;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      sources_[i] += step;
      ptx::cp_async_cg_16_if(i * kThreads + Thread() < 3 * kPerZTap,
                             &shared_.weights[stage % kStages][i * kThreads] + Thread(),
                             sources_[i], true);
    }
    ptx::cp_async_commit_group();
  }

 private:
  const WeightStrides& strides_;
  WarpgroupShared& shared_;
  const char* sources_[2];
};

// Cuts the scheduler's stacks into tiles of up to kPlanes planes.
class TileCutter {
 public:
  __device__ __forceinline__ TileCutter(const ConvolutionProblem& schedule, int planes_per_unit,
                                        int depth, int worker, int workers)
      : scheduler_(schedule, worker, workers), planes_per_unit_(planes_per_unit), depth_(depth) {}

  // `tile` must hold the one before, or zeros at first.
  __device__ __forceinline__ bool Next(WorkTile& tile) {
    if (tile.z_end == stack_end_) {
      if (!scheduler_.Next(tile)) return false;
      stack_end_ = min(tile.z_end * planes_per_unit_, depth_);
      tile.z_end = tile.z_begin * planes_per_unit_;
    }
    tile.z_begin = tile.z_end;
    // A last tile of two planes would take as long as one of four.
    const int left = stack_end_ - tile.z_begin;
    tile.z_end += left <= kPlanes ? left : left <= kPlanes + 2 ? kPlanes - 2 : kPlanes;
    return true;
  }

 private:
  TileScheduler scheduler_;
  const int planes_per_unit_;
  const int depth_;
  int stack_end_ = 0;
};

__device__ __forceinline__ void ListHaloVoxels(const ConvolutionProblem& problem,
                                               const WorkTile& tile, WarpgroupShared& shared) {
  if (Thread() >= kHaloPlane) return;
  const auto [depth, height, width] = problem.extent;
  const int y = tile.y - 1 + Thread() / kHalo;
  const int x = tile.x - 1 + Thread() % kHalo;
  const int first = ((tile.item * depth + tile.z_begin - 1) * height + y) * width + x;
  const int z_end = y >= 0 && y < height && x >= 0 && x < width ? min(depth, tile.z_end + 1) : 0;
  int* voxels = shared.voxels + Thread();
#pragma unroll
  for (int plane = 0; plane < kPlanes + 2; ++plane) {
    const int z = tile.z_begin - 1 + plane;
    voxels[plane * kHaloPlane] = z >= 0 && z < z_end ? first + plane * height * width : -1;
  }
  // A loop of its own keeps the branches out of the first.
  if (problem.mask.bricks == nullptr) return;
#pragma unroll
  for (int plane = 0; plane < kPlanes + 2; ++plane) {
    const int z = tile.z_begin - 1 + plane;
    if (z >= 0 && z < z_end && !IsLive(problem, tile.item, z, y, x))
      voxels[plane * kHaloPlane] = -1;
  }
}

template <typename Traits>
__device__ __forceinline__ void StartHaloCopy(const ConvolutionProblem& problem, int k_step,
                                              WarpgroupShared& shared) {
  const int half = Thread() % 2;
  const unsigned channels = Traits::kFourChannels ? 4 : problem.shape.in;
  const __half* x = static_cast<const __half*>(problem.x) +
                    (Traits::kFourChannels ? 0 : k_step * kMmaK + 8 * half);
  int voxels[kVectorsPerThread];
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    voxels[i] = shared.voxels[i * kThreads / 2 + Thread() / 2 + Traits::kFourChannels * half];
  }
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int at = i * kThreads / 2 + Thread() / 2;
    const uint64_t voxel = static_cast<unsigned>(max(voxels[i], 0));
    if constexpr (Traits::kFourChannels) {
      HalfVector<4>* target = reinterpret_cast<HalfVector<4>*>(&shared.halo[at]) + half;
      if (voxels[i] >= 0) {
        ptx::cp_async_ca_8(target, x + voxel * channels);
      } else {
        *target = {};
      }
    } else {
      ptx::cp_async_cg_16(&shared.halo[HaloIndex(Thread() / 2, half) + i * kThreads],
                          x + voxel * channels, voxels[i] >= 0);
    }
  }
  ptx::cp_async_commit_group();
}

// Applies the norm and the SiLU to the vectors that this thread has copied. Dead ones stay zero.
__device__ __forceinline__ void ActivateHalo(int k_step, int planes, WarpgroupShared& shared) {
  const int half = Thread() % 2;
  Affine norm[8];
#pragma unroll
  for (int c = 0; c < 8; ++c) norm[c] = shared.norm[k_step * kMmaK + 8 * half + c];
  HalfVector<8>* const own = shared.halo + HaloIndex(Thread() / 2, half);
  // Loads come some vectors ahead, because the compiler may not move one past a store.
  constexpr int kPrefetched = 4;
  HalfVector<8> vectors[kPrefetched];
#pragma unroll
  for (int i = 0; i < kPrefetched; ++i) vectors[i] = own[i * kThreads];
#pragma unroll 1
  for (int first = 0; first * kThreads / 2 < (planes + 2) * kHaloPlane; first += kPrefetched) {
    int voxels[kPrefetched];
#pragma unroll
    for (int i = 0; i < kPrefetched; ++i) {
      voxels[i] = shared.voxels[(first + i) * kThreads / 2 + Thread() / 2];
    }
#pragma unroll
    for (int i = 0; i < kPrefetched; ++i) {
      HalfVector<8> activated;
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        activated.pairs[p] = ActivatePair(vectors[i].pairs[p], norm + 2 * p) & ~(voxels[i] >> 31);
      }
      vectors[i] = own[((first + kPrefetched) % kVectorsPerThread + i) * kThreads];
      own[(first + i) * kThreads] = activated;
    }
  }
}

// A thread's voxels of one tile: those at one x, in two lines of every plane.
class OutputVoxels {
 public:
  // None is live.
  OutputVoxels() = default;

  __device__ __forceinline__ OutputVoxels(const ConvolutionProblem& problem, const WorkTile& tile,
                                          int n_tile) {
    const auto [depth, height, width] = problem.extent;
    const int y = tile.y + AccumCoordinate::y();
    const int x = tile.x + AccumCoordinate::x();
    const int voxel = ((tile.item * depth + tile.z_begin) * height + y) * width + x;
    first_ = int64_t{voxel} * problem.shape.out + n_tile * kTileN + 8 * AccumCoordinate::quarter();
    const int lines = x >= width || y >= height ? 0 : y + 1 < height ? 0xffff : 0x5555;
    live_ = lines >> 2 * (kPlanes - (tile.z_end - tile.z_begin));
    // With larger bricks, the scheduler yields no patch that has a dead voxel.
    if (problem.mask.bricks == nullptr || 1 << problem.mask.shift >= kPatch) return;
#pragma unroll
    for (int i = 0; i < 2 * kPlanes; ++i) {
      const int z = min(tile.z_begin + i / 2, depth - 1);
      live_ &= ~(int{!IsLive(problem, tile.item, z, y + i % 2, x)} << i);
    }
  }

  __device__ __forceinline__ int count() const { return __popc(live_); }

  // Calls visit(plane, h, whether it is live, its first channel in `array`) for each voxel.
  template <typename Half, typename Visit>
  __device__ __forceinline__ void ForEach(const ConvolutionProblem& problem, Half* array,
                                          Visit&& visit) const {
    const int line = problem.extent[2] * problem.shape.out;
    array += first_;
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane, array += problem.extent[1] * line) {
#pragma unroll
      for (int h = 0; h < 2; ++h) visit(plane, h, live_ >> (2 * plane + h) & 1, array + h * line);
    }
  }

 private:
  int64_t first_ = 0;
  int live_ = 0;
};

using Accumulators = float[kPlanes][kTileN / 2];
using Residuals = HalfVector<8>[kPlanes][2];

__device__ __forceinline__ void LoadResiduals(Residuals& residuals,
                                              const ConvolutionProblem& problem,
                                              const OutputVoxels& voxels) {
  voxels.ForEach(problem, static_cast<const __half*>(problem.residual),
                 [&](int plane, int h, bool live, const __half* source) {
                   ptx::ld_global_v4_if(live, residuals[plane][h].pairs, source);
                 });
}

__device__ __forceinline__ void StartFromBias(Accumulators& acc, const float* bias) {
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    const float value = bias[8 * AccumCoordinate::quarter() + c];
#pragma unroll
    for (int i = 0; i < 2 * kPlanes; ++i) acc[i / 2][AccumIndex(i % 2, c)] = value;
  }
}

// Each plane has sums of its own, because which planes go together depends on the batch.
__device__ __forceinline__ void Store(const Accumulators& acc, const ConvolutionProblem& problem,
                                      const OutputVoxels& voxels, MomentSums<8>& moments) {
  // Adding to minus zero takes no instruction.
  float partial[kPlanes][4];
  voxels.ForEach(problem, static_cast<__half*>(problem.y),
                 [&](int plane, int h, bool live, __half* target) {
                   float own[4] = {-0.F, -0.F, -0.F, -0.F};
                   ptx::st_global_v4_if(live, target, RoundVoxel<8>(acc[plane], h, own).pairs);
#pragma unroll
                   for (int i = 0; i < 4; ++i) {
                     const float before = h == 0 ? -0.F : partial[plane][i];
                     partial[plane][i] = live ? before + own[i] : before;
                   }
                 });
#pragma unroll
  for (int plane = 0; plane < kPlanes; ++plane) moments.Add(partial[plane]);
}

// The MMAs of one K step, for the first kDepth planes. The ring has its first stage, and leaves
// with that of the next K step.
template <typename Traits, int kDepth>
__device__ __forceinline__ void MultiplyKStep(Accumulators& acc, Conv3dShared& block, int warpgroup,
                                              WeightRing& ring, bool last_k_step) {
  const WarpgroupShared& shared = block.warpgroups[warpgroup];
  const int line = AccumCoordinate::y() + gpu::LdmatrixA::row() / kPatch;
  const int half = gpu::LdmatrixA::vector();
  const int first = line * kHalo + gpu::LdmatrixA::row() % kPatch;
  // HaloIndex repeats after eight voxels, so eight addresses serve the whole halo.
  const auto row_at = [&](int step) {
    return shared.halo + (Traits::kFourChannels
                              ? first + step + 2 * half
                              : HaloIndex(first + step % 8, half) + step / 8 * 16);
  };
#pragma unroll
  for (int stage = 0; stage < Traits::kStagesPerKStep; ++stage) {
    uint32_t b[3 * kTileN / 16][4];
#pragma unroll
    for (int i = 0; i < 3 * kTileN / 16; ++i) {
      ptx::ldmatrix_x4<false>(b[i], &shared.weights[stage % kStages][32 * i + gpu::LaneIndex()]);
    }
#pragma unroll
    for (int plane = 0; plane < kDepth + 2; ++plane) {
      uint32_t a[4];
      ptx::ldmatrix_x4<false>(
          a, row_at(plane * kHaloPlane + stage / Traits::kXTaps * kHalo + stage % Traits::kXTaps));
      // Every warp has this stage in its registers by now. Meeting here, and not between two
      // stages, lets the next one's fragments be loaded behind this one's MMAs.
      if (plane == kDepth / 2 + 1) {
        ptx::cp_async_wait_group<kStages - 2>();
        gpu::SyncWarpgroup(warpgroup);
        ring.StartCopy((stage + kStages) % Traits::kStagesPerKStep, last_k_step,
                       std::bit_cast<int>(acc[0][0]));
        if (Traits::kTakesTurns && stage == Traits::kLastStageOfTurn && Thread() == 0) {
          atomicExch(&block.turn, 0);
        }
      }
#pragma unroll
      for (int pair = 0; pair < 3 * kTileN / 8; ++pair) {
        const int z = plane - pair / (kTileN / 8);
        if (z < 0 || z >= kDepth) continue;
        const uint32_t* fragment = b[pair / 2] + pair % 2 * 2;
        ptx::mma_m16n8k16<__half>(acc[z] + pair % (kTileN / 8) * 4, a, fragment[0], fragment[1]);
      }
    }
  }
}

// `schedule` is the problem with `planes_per_unit` times fewer planes.
template <typename Traits>
__global__ void __launch_bounds__(kWarpgroups* kThreads, 1)
    Sm80Conv3dKernel(const __grid_constant__ ConvolutionProblem problem,
                     const __grid_constant__ ConvolutionProblem schedule, int planes_per_unit,
                     const __grid_constant__ WeightStrides strides, int n_tiles) {
  auto& block = *reinterpret_cast<Conv3dShared*>(gpu::DynamicShared());
  const int warpgroup = gpu::WarpgroupIndex();
  WarpgroupShared& shared = block.warpgroups[warpgroup];
  const int n_tile = blockIdx.x % n_tiles;
  const int k_steps = Traits::kFourChannels ? 1 : problem.shape.in / kMmaK;
  const bool has_norm = !Traits::kFourChannels && problem.norm.moments != nullptr;

  WeightRing ring(problem, strides, n_tile, shared);
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) ring.StartCopy(stage);
  if (const int at = kHaloVoxels + Thread(); at <= kPaddedVoxels) shared.voxels[at] = -1;
  if (threadIdx.x < kTileN) {
    block.bias[threadIdx.x] = problem.bias ? problem.bias[n_tile * kTileN + threadIdx.x] : 0;
  }
  if (threadIdx.x == 0) block.turn = 0;
  TileCutter tiles(schedule, planes_per_unit, problem.extent[0],
                   blockIdx.x / n_tiles * kWarpgroups + warpgroup,
                   gridDim.x / n_tiles * kWarpgroups);
  __syncthreads();

  Accumulators acc = {};
  OutputVoxels computed;
  MomentSums<8> moments;
  int stored = 0;
  int item = -1;
  for (WorkTile tile = {};;) {
    const bool more = tiles.Next(tile);
    OutputVoxels next;
    if (more) {
      ListHaloVoxels(problem, tile, shared);
      gpu::SyncWarpgroup(warpgroup);
      StartHaloCopy<Traits>(problem, 0, shared);
      next = OutputVoxels(problem, tile, n_tile);
    }
    Residuals residuals = {};
    if (problem.residual != nullptr) LoadResiduals(residuals, problem, next);
    Store(acc, problem, computed, moments);
    stored += computed.count();
    if (!more || tile.item != item) {
      if (problem.moments != nullptr && item >= 0) {
        const int channel = item * problem.shape.out + n_tile * kTileN;
        moments.Flush(problem.moments + channel / kMomentChannels, stored);
      }
      if (!more) break;
      stored = 0;
      item = tile.item;
      if (has_norm) FillNorm(problem, problem.shape.in, item, 0.5F, warpgroup, shared.norm);
    }
    computed = next;
    StartFromBias(acc, block.bias);
    if (problem.residual != nullptr) {
#pragma unroll
      for (int i = 0; i < 2 * kPlanes; ++i) AddResidual(acc[i / 2], i % 2, residuals[i / 2][i % 2]);
    }

    const int planes = tile.z_end - tile.z_begin;
#pragma unroll 1
    for (int k_step = 0;; ++k_step) {
      ptx::cp_async_wait_group();
      if (has_norm) ActivateHalo(k_step, planes, shared);
      if (Traits::kTakesTurns && Thread() == 0) {
        while (atomicExch(&block.turn, 1) != 0) {
        }
      }
      gpu::SyncWarpgroup(warpgroup);
      const bool last = k_step + 1 == k_steps;
      if (Traits::kFourChannels || planes > 6) {
        MultiplyKStep<Traits, 8>(acc, block, warpgroup, ring, last);
      } else if (planes > 4) {
        MultiplyKStep<Traits, 6>(acc, block, warpgroup, ring, last);
      } else {
        MultiplyKStep<Traits, 4>(acc, block, warpgroup, ring, last);
      }
      if (last) break;
      gpu::SyncWarpgroup(warpgroup);
      StartHaloCopy<Traits>(problem, k_step + 1, shared);
    }
  }
  ptx::cp_async_wait_group();
}

template <typename Traits>
Status LaunchConv3d(const ConvolutionProblem& problem, cudaStream_t stream) {
  // Without a mask, warpgroups get whole pairs of planes. A mask's list counts single ones.
  const int planes_per_unit = problem.mask.bricks == nullptr ? 2 : 1;
  ConvolutionProblem schedule = problem;
  schedule.extent[0] = CeilDiv(problem.extent[0], planes_per_unit);
  const int n_tiles = problem.shape.out / kTileN;
  const int blocks_per_n_tile =
      std::max(gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount) / n_tiles, 1);
  gpu::Launch(Sm80Conv3dKernel<Traits>,
              {dim3(blocks_per_n_tile * n_tiles), kWarpgroups * kThreads, sizeof(Conv3dShared)},
              stream, problem, schedule, planes_per_unit, WeightStrides(problem.shape), n_tiles);
  return gpu::LaunchStatus("convolution");
}

}  // namespace

Status Sm80Conv3d(const ConvolutionProblem& problem, cudaStream_t stream) {
  if (problem.shape.out == 1) return Sm80Head(problem, stream);
  return problem.shape.in == 4 ? LaunchConv3d<Conv3dTraits<true>>(problem, stream)
                               : LaunchConv3d<Conv3dTraits<false>>(problem, stream);
}

}  // namespace stillvox::kernels::convolution
