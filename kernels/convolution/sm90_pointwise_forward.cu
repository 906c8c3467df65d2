// The convolutions whose windows do not overlap, on sm90: 1x1x1, and 2x2x2 down and up. Each is a
// memory-bound GEMM with a row for each coarse voxel.
//
// Tiling. Blocks are persistent. Each of their consumer warpgroups takes one 8x8 patch at a time
// (M = 64), and computes all its outputs in N tiles of 64.
//
// Pipeline. Each consumer has a producer warp, which fills a ring with TMA: the chunks of a patch's
// input, then those of its residual. The consumer reads them into wgmma's register fragments, and
// stores from its accumulators.
//
// Shared memory. All the weights, as unswizzled core matrices; the bias; and for each consumer its
// ring, its norm coefficients and the ring's mbarriers.
#include "kernels/attention/dependent_launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/convolution/passes.h"
#include "kernels/convolution/prologue_epilogue.cuh"
#include "kernels/convolution/sm90_tensor_map.cuh"
#include "kernels/ptx/compiler_fence.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace stillvox::kernels::convolution {
namespace {

using Kind = ConvolutionKind;

constexpr int kConsumers = 2;
constexpr int kSlots = 4;
constexpr int kThreads = kConsumers * (gpu::kWarpgroupThreads + 32);
constexpr int kChunkBytes = kPatch * kPatch * kPointwiseTileN * 2;

template <Kind kKind, int kIn, int kOut>
struct PointwiseLayout {
  static constexpr int kRows = RowsOf({kKind, kIn, kOut});
  static constexpr int kColumns = ColumnsOf({kKind, kIn, kOut});
  static constexpr int kWeightBytes = kRows * kColumns * 2;
  static constexpr int kConsumerStart = kWeightBytes + kRows * sizeof(float);
  // Within a consumer's part.
  static constexpr int kNormStart = kSlots * kChunkBytes;
  static constexpr int kBarrierStart = kNormStart + kIn * sizeof(Affine);
  static constexpr int kConsumerBytes = kBarrierStart + 128;
  static constexpr int kSharedBytes = kConsumerStart + kConsumers * kConsumerBytes;
  static_assert(kSharedBytes <= 227 * 1024 && 16 * kSlots <= 128);

  struct Maps {
    ChunkMap<kIn, kKind == Kind::kDown> x;
    ChunkMap<kOut, kKind == Kind::kUp> residual;
  };
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A segment is 32 values of a row, of which each lane of a quad has a vector of 8.
constexpr int kSegment = 32;
constexpr int kKStepBytes = kPointwiseTileN * kMmaK * 2;

// One side's place in a ring of chunks.
class ChunkRing {
 public:
  __device__ __forceinline__ ChunkRing(const char* slots, const char* mbarriers)
      : slots_(slots), mbarriers_(ptx::cvta_to_shared(mbarriers)) {}

  // One thread calls this, and a block-wide barrier follows.
  __device__ __forceinline__ void InitBarriers() const {
    for (int slot = 0; slot < kSlots; ++slot) {
      ptx::mbarrier_init(Full(slot), 1);
      ptx::mbarrier_init(Empty(slot), gpu::kWarpgroupThreads);
    }
  }

  template <typename Map>
  __device__ __forceinline__ void Produce(const Map& map, const WorkTile& tile, int plane,
                                          int chunk) {
    // The first time round, this waits on the phase before the first, which counts as complete.
    ptx::mbarrier_wait_parity(Empty(slot_), phase_ ^ 1);
    if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(Full(slot_), kChunkBytes);
      map.StartLoad(ptx::cvta_to_shared(slots_) + slot_ * kChunkBytes, plane, tile.y, tile.x, chunk,
                    Full(slot_));
    }
    Advance();
  }

  // Reads a lane's vectors in the next chunk's two segments, for each of its two voxels.
  __device__ __forceinline__ void Consume(HalfVector<8> (*segments)[2]) {
    ptx::mbarrier_wait_parity(Full(slot_), phase_);
    const auto* vectors = reinterpret_cast<const HalfVector<8>*>(slots_ + slot_ * kChunkBytes) +
                          (AccumCoordinate::y() * kPatch + AccumCoordinate::x()) * 8 +
                          AccumCoordinate::quarter();
#pragma unroll
    for (int i = 0; i < 4; ++i) segments[i / 2][i % 2] = vectors[i % 2 * kPatch * 8 + i / 2 * 4];
    // Without the fence, TMA can overwrite the slot before these loads have been served.
    ptx::fence_proxy_async();
    ptx::mbarrier_arrive(Empty(slot_));
    Advance();
  }

 private:
  __device__ __forceinline__ uint32_t Full(int slot) const { return mbarriers_ + 16 * slot; }
  __device__ __forceinline__ uint32_t Empty(int slot) const { return Full(slot) + 8; }

  __device__ __forceinline__ void Advance() {
    if (++slot_ < kSlots) return;
    slot_ = 0;
    phase_ ^= 1;
  }

  const char* const slots_;
  const uint32_t mbarriers_;
  int slot_ = 0;
  int phase_ = 0;
};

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
  __device__ __forceinline__ Pointwise(const ConvolutionProblem& problem, const Affine* norm,
                                       ChunkRing ring)
      : problem_(problem), norm_(norm), ring_(ring) {}

  __device__ __forceinline__ void Compute(const WorkTile& tile, int z) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      live_[h] = IsLive(problem_, tile.item, z, tile.y + AccumCoordinate::y() + h,
                        tile.x + AccumCoordinate::x());
      stored_ += live_[h] ? Layout::kRows / kOut : 0;
    }
    const RowOffsets<kOut, kKind == Kind::kUp> outputs(problem_, tile, z);
#pragma unroll
    for (int pass = 0; pass < kOutputPasses; ++pass) {
      const int first_segment = 2 * pass * kNTiles;
      Accumulators acc;
      StartFromBias(acc, first_segment);
#pragma unroll
      for (int part = 0; part < kInputPasses; ++part) {
        if (pass == 0) Load();
        Gemm(acc, pass * kNTiles, part * kSegments);
      }
      HalfVector<8> residual[2][2] = {};
      if (kKind != Kind::kDown && problem_.residual != nullptr) ring_.Consume(residual);
#pragma unroll
      for (int i = 0; i < 2 * kNTiles; ++i) {
        float partial[4] = {};
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          __half* target = static_cast<__half*>(problem_.y) + outputs.At(h, first_segment + i);
          float* segment = acc[i / 2] + i % 2 * 16;
          if (kKind != Kind::kDown) AddResidual(segment, h, residual[i % 2][h]);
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

  __device__ __forceinline__ void Load() {
#pragma unroll
    for (int segment = 0; segment < kSegments; segment += 2) ring_.Consume(vectors_ + segment);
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
  ChunkRing ring_;
  bool live_[2];
  HalfVector<8> vectors_[kSegments][2];
  MomentSums<8> moments_[std::max(kMomentSegments, 1)];
  int stored_ = 0;
};

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <Kind kKind, int kIn, int kOut>
__global__ void __launch_bounds__(kThreads, 1)
    Sm90PointwiseKernel(const __grid_constant__ ConvolutionProblem problem, const __grid_constant__
                        typename PointwiseLayout<kKind, kIn, kOut>::Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Layout = PointwiseLayout<kKind, kIn, kOut>;
  ptx::griddepcontrol_launch_dependents();
  const int warp = __shfl_sync(gpu::kFullMask, threadIdx.x / 32, 0);
  const bool produces = warp >= 4 * kConsumers;
  const int consumer = produces ? warp - 4 * kConsumers : warp / 4;
  char* const shared = gpu::DynamicShared();
  char* const memory = shared + Layout::kConsumerStart + consumer * Layout::kConsumerBytes;
  auto* const norm = reinterpret_cast<Affine*>(memory + Layout::kNormStart);
  StartWeightCopy(shared, problem.weight, Layout::kWeightBytes);
  for (int row = threadIdx.x; row < Layout::kRows; row += blockDim.x) {
    reinterpret_cast<float*>(shared + Layout::kWeightBytes)[row] =
        problem.bias == nullptr ? 0 : problem.bias[row];
  }
  TileScheduler scheduler(problem, blockIdx.x * kConsumers + consumer, gridDim.x * kConsumers);
  ChunkRing ring(memory, memory + Layout::kBarrierStart);
  if (produces && ptx::elect_sync()) ring.InitBarriers();
  FinishWeightCopy();
  ptx::griddepcontrol_wait();

  if (produces) {
    const int residuals = problem.residual == nullptr ? 0 : Layout::kRows / kPointwiseTileN;
    for (WorkTile tile; scheduler.Next(tile);) {
      for (int z = tile.z_begin; z < tile.z_end; ++z) {
        const int plane = tile.item * problem.extent[0] + z;
        for (int chunk = 0; chunk < Layout::kColumns / kPointwiseTileN; ++chunk) {
          ring.Produce(maps.x, tile, plane, chunk);
        }
        for (int chunk = 0; chunk < residuals; ++chunk) {
          ring.Produce(maps.residual, tile, plane, chunk);
        }
      }
    }
    return;
  }

  Pointwise<kKind, kIn, kOut> worker(problem, norm, ring);
  int item = -1;
  for (WorkTile tile; scheduler.Next(tile);) {
    if (tile.item != item) {
      worker.FlushMoments(item);
      item = tile.item;
      if (kKind == Kind::k1x1x1 && problem.norm.moments != nullptr) {
        FillNorm(problem, kIn, item, 1, consumer, norm);
      }
    }
#pragma unroll 1
    for (int z = tile.z_begin; z < tile.z_end; ++z) worker.Compute(tile, z);
  }
  worker.FlushMoments(item);
#endif
}

template <Kind kKind, int kIn, int kOut>
Status LaunchPointwise(const ConvolutionProblem& problem, cudaStream_t stream) {
  using Layout = PointwiseLayout<kKind, kIn, kOut>;
  typename Layout::Maps maps;
  if (Status status = maps.x.Encode(problem, problem.x); !status.ok()) return status;
  if (problem.residual != nullptr) {
    if (Status status = maps.residual.Encode(problem, problem.residual); !status.ok())
      return status;
  }
  attention::LaunchDependentIf(
      problem.starts_early, Sm90PointwiseKernel<kKind, kIn, kOut>,
      {dim3(gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount)), kThreads, Layout::kSharedBytes},
      stream, problem, maps);
  return gpu::LaunchStatus("convolution");
}

// The layers of a level that is kWidth wide.
template <int kWidth>
Status LaunchAtWidth(const ConvolutionProblem& problem, cudaStream_t stream) {
  const auto [kind, in, out] = problem.shape;
  const auto launch = kind == Kind::kDown ? LaunchPointwise<Kind::kDown, kWidth / 2, kWidth>
                      : kind == Kind::kUp ? LaunchPointwise<Kind::kUp, kWidth, kWidth / 2>
                      : out == in         ? LaunchPointwise<Kind::k1x1x1, kWidth, kWidth>
                                          : LaunchPointwise<Kind::k1x1x1, kWidth, 3 * kWidth>;
  return launch(problem, stream);
}

}  // namespace

Status Sm90Pointwise(const ConvolutionProblem& problem, cudaStream_t stream) {
  const int width = problem.shape.kind == Kind::kDown ? problem.shape.out : problem.shape.in;
  return width == 64 ? LaunchAtWidth<64>(problem, stream) : LaunchAtWidth<128>(problem, stream);
}

}  // namespace stillvox::kernels::convolution
