// The 3x3x3 convolution on Hopper.
//
// A block keeps the weights of one slice of the output channels in shared memory. Each of its
// warpgroups works alone, and marches along z through an 8x8 column. It loads the 10x10 halo of a
// plane, applies the norm and the SiLU once a value, and puts it in shared memory, where each of
// the nine taps in the plane is the same operand at another address. The three z taps lie side by
// side in one product, so a plane is read once for the three planes that it adds to. While one
// warpgroup loads and stores, the others keep the tensor cores busy.
#include "kernels/common/launch.cuh"
#include "kernels/convolution/passes.h"
#include "kernels/convolution/stages.cuh"

namespace stillvox::kernels::convolution {
namespace {

constexpr int kWarpgroups = 4;
constexpr int kHalo = kPatch + 2;
constexpr int kHaloVoxels = kHalo * kHalo;

template <int kIn, int kSlice>
struct CubeLayout {
  static constexpr int kPieceChannels = kIn < 8 ? kIn : 8;
  static constexpr int kPieces = kIn / kPieceChannels;  // Of a voxel.
  static constexpr int kOperandBytes = 3 * kSlice * kDepth * 2;
  static constexpr int kWeightBytes = OperandsOf(kIn) * kOperandBytes;
  // A stage has a sheet of the halo's voxels for each piece. The padding puts the pieces that
  // eight lanes store in different banks.
  static constexpr int kSheetBytes = kHaloVoxels * 16 + (kPieces == 4 ? 32 : 16);
  static constexpr int kStageBytes = CeilDiv(kPieces * kSheetBytes, 128) * 128;
  // After the weights each warpgroup has its stage, its norm and its residuals.
  static constexpr int kResidualStart = kStageBytes + 128 * sizeof(Affine);
  static constexpr int kOwnBytes = kResidualStart + kPatch * kPatch * kSlice * 2;
  static constexpr int kSharedBytes = kWeightBytes + kWarpgroups * kOwnBytes;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A thread's part of a plane's halo, on its way from global to shared memory. It is the same piece
// of several voxels.
template <int kIn, int kSlice>
class Halo {
  using Layout = CubeLayout<kIn, kSlice>;
  static constexpr int kChannels = Layout::kPieceChannels;
  static constexpr int kStride = gpu::kWarpgroup / Layout::kPieces;
  static constexpr int kCount = CeilDiv(kHaloVoxels, kStride);

 public:
  __device__ __forceinline__ explicit Halo(const ConvolutionProblem& problem) : problem_(problem) {}

  __device__ __forceinline__ bool HasNorm() const {
    return kIn >= 32 && problem_.norm.moments != nullptr;
  }

  // `table` is halved, which is the form that the SiLU needs.
  __device__ __forceinline__ void TakeNorm(const Affine* table) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) norm_[c] = table[piece() * kChannels + c];
  }

  __device__ __forceinline__ void Fetch(const Run& run, int z, bool first) {
    const auto [depth, height, width] = problem_.extent;
    // What follows from this is cheap to work out again, and would otherwise be kept in registers.
    unsigned own = voxel(0);
    asm volatile("" : "+r"(own));
    const auto line_of = [&](int i) { return (own + i * kStride) * CeilDiv(2048, kHalo) >> 11; };
    if (first || StartsBrick(problem_.mask, z)) {
      live_ = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int y = line_of(i);
        const int x = own + i * kStride - y * kHalo;
        live_ |= int{y < kHalo && IsLive(problem_, run.item, z, run.y - 1 + y, run.x - 1 + x)} << i;
      }
    }
    const int start = ((run.item * depth + z) * height + run.y - 1) * width + run.x - 1 + own;
    const __half* source =
        static_cast<const __half*>(problem_.x) + int64_t{start} * kIn + piece() * kChannels;
    const int gap = (width - kHalo) * kIn;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const __half* address =
          source + int64_t{gap} * static_cast<int>(line_of(i)) + i * kStride * kIn;
      pieces_[i] = LoadPiece<kChannels>(address, live_ >> i & 1);
      // The products of a first or last layer are too short to hide the wait for memory.
      if ((kIn == 4 || kSlice == 8) && (live_ >> i & 1) != 0 && z + 2 < min(depth, run.z_end + 1)) {
        gpu::PrefetchToL2(address + 2 * height * width * kIn);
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
        const float2 pair = pieces_[i].Pair(p);
        pieces_[i].pairs[p] =
            gpu::PackPair<__half>(Silu(pair.x, norm_[2 * p]), Silu(pair.y, norm_[2 * p + 1]));
      }
    }
  }

  __device__ __forceinline__ void Stage(char* stage) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      auto* place = reinterpret_cast<Piece<kChannels>*>(stage + piece() * Layout::kSheetBytes +
                                                        16 * voxel(i));
      if (voxel(i) < kHaloVoxels) *place = pieces_[i];
      // A voxel of four channels also fills the second half of the place before its own.
      if (kIn == 4 && voxel(i) > 0 && voxel(i) <= kHaloVoxels) place[-1] = pieces_[i];
    }
    gpu::PublishShared();
  }

 private:
  __device__ __forceinline__ static int piece() { return threadIdx.x % Layout::kPieces; }
  __device__ __forceinline__ static unsigned voxel(int i) {
    return threadIdx.x % gpu::kWarpgroup / Layout::kPieces + i * kStride;
  }

  // silu(2h) = h + h tanh(h) takes one special function where the usual form takes two. Its error
  // is less than that of rounding the argument to float16.
  __device__ __forceinline__ static float Silu(float value, const Affine& halved) {
    const float half = fmaf(halved.gain, value, halved.offset);
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half));
    return fmaf(half, tanh, half);
  }

  const ConvolutionProblem& problem_;
  Piece<kChannels> pieces_[kCount];
  Affine norm_[kChannels];
  int live_;
};

// A thread's sums for three consecutive output planes, and their way out.
template <int kSlice>
class Planes {
  static constexpr int kChannels = kSlice / 4;
  static constexpr int kEach = kSlice / 2;
  // The narrowest slice is there for a single channel.
  static constexpr bool kSingle = kSlice == 8;
  static constexpr int kStored = kSingle ? 4 : kChannels;

 public:
  __device__ __forceinline__ Planes(const ConvolutionProblem& problem, int slice, char* residuals)
      : problem_(problem),
        slice_(slice),
        slots_(reinterpret_cast<Piece<kStored>*>(residuals) + threadIdx.x % gpu::kWarpgroup) {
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
    // The assembler would fold plain moves into the last product, and then serialise them all.
#pragma unroll
    for (int i = 0; i < 2 * kEach; ++i) sums[i] = __fadd_rn(sums[i + kEach], 0);
#pragma unroll
    for (int i = 0; i < kEach; ++i) sums[2 * kEach + SumIndex(i % 2, i / 2)] = bias_[i / 2];
  }

  // Says that the earliest plane is `z`, and starts to load its residual.
  __device__ __forceinline__ void Aim(const Run& run, int z) {
    const auto [depth, height, width] = problem_.extent;
    const int y = run.y + Place::y();
    const int x = run.x + Place::x();
    voxel_ = ((run.item * depth + z) * height + y) * width + x;
    if (z < run.z_begin) {
      live_ = 0;
    } else if (z == run.z_begin || StartsBrick(problem_.mask, z)) {
      live_ = IsLive(problem_, run.item, z, y, x) | IsLive(problem_, run.item, z, y + 1, x) << 1;
    }
    if (!kSingle && problem_.residual != nullptr) FetchResidual();
  }

  __device__ __forceinline__ void Store() {
    auto* y = static_cast<__half*>(problem_.y);
    const auto* residual = static_cast<const __half*>(problem_.residual);
    if constexpr (kSingle) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if ((live_ >> h & 1) == 0 || Place::quarter() != 0) continue;
        y[At(h)] = sums[SumIndex(h, 0)] + (residual ? __half2float(residual[At(h)]) : 0);
      }
    } else {
      if (residual != nullptr) {
        gpu::WaitForCopies();
#pragma unroll
        for (int h = 0; h < 2; ++h) AddResidual(sums, h, slots_[h * gpu::kWarpgroup]);
      }
      float partial[kChannels / 2] = {};
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if (live_ >> h & 1) StoreVoxel<kChannels>(sums, h, y + At(h), partial);
      }
      stored_ += __popc(live_);
      moments_.Add(partial);
    }
  }

  __device__ __forceinline__ void FlushMoments(int item) {
    if (kSingle || problem_.moments == nullptr || item < 0) return;
    moments_.Flush(problem_.moments + (item * problem_.shape.out + slice_ * kSlice) / kQuad,
                   stored_);
    stored_ = 0;
  }

  float sums[3 * kEach] = {};

 private:
  // Through shared memory, because a load into registers would share the halo's scoreboard, and
  // whoever waited for one would wait for both.
  __device__ __forceinline__ void FetchResidual() const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if ((live_ >> h & 1) == 0) continue;
      const __half* source = static_cast<const __half*>(problem_.residual) + At(h);
      if constexpr (kStored == 8) {
        gpu::CopyAsync16(slots_ + h * gpu::kWarpgroup, source, true);
      } else {
        gpu::CopyAsync8(slots_ + h * gpu::kWarpgroup, source);
      }
    }
    gpu::CommitCopies();
  }

  __device__ __forceinline__ int channel() const {
    return slice_ * kSlice + Place::quarter() * kChannels;
  }

  __device__ __forceinline__ int64_t At(int h) const {
    return int64_t{voxel_ + h * problem_.extent[2]} * problem_.shape.out + channel();
  }

  const ConvolutionProblem& problem_;
  const int slice_;
  Piece<kStored>* const slots_;
  float bias_[kChannels];
  int voxel_;
  int live_;
  MomentSums<kStored> moments_;
  int stored_ = 0;
};

template <int kIn, int kSlice>
__device__ __forceinline__ void MultiplyPlane(float (&sums)[3 * kSlice / 2], const char* stage,
                                              const char* weights) {
  using Layout = CubeLayout<kIn, kSlice>;
  // With four channels, the depth is four voxels along x, of which the last meets weights of zero.
  const auto halo = gpu::SharedMatrix::At(stage, kIn == 4 ? 32 : Layout::kSheetBytes, kHalo * 16);
  const auto taps = gpu::SharedMatrix::At(weights, Layout::kOperandBytes / 2, 128);
  gpu::Pin(sums);
  gpu::BeginProducts();
#pragma unroll
  for (int i = 0; i < OperandsOf(kIn); ++i) {
    constexpr int kSteps = CeilDiv(kIn, kDepth);
    const int tap = kIn == 4 ? 3 * i : i / kSteps;
    gpu::Wgmma(sums,
               halo.Moved(i % kSteps * 2 * Layout::kSheetBytes + (tap / 3 * kHalo + tap % 3) * 16),
               taps.Moved(i * Layout::kOperandBytes));
  }
  gpu::CommitProducts();
}

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <int kIn, int kSlice>
__global__ void __launch_bounds__(kWarpgroups* gpu::kWarpgroup, 1)
    CubeKernel(const __grid_constant__ ConvolutionProblem problem, int slices) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Layout = CubeLayout<kIn, kSlice>;
  const int group = gpu::WarpgroupIndex();
  const int slice = blockIdx.x % slices;
  char* const weights = gpu::DynamicShared();
  char* const stage = weights + Layout::kWeightBytes + group * Layout::kOwnBytes;
  auto* const norm = reinterpret_cast<Affine*>(stage + Layout::kStageBytes);

  StartWeightCopy(weights, static_cast<const char*>(problem.weight) + slice * Layout::kWeightBytes,
                  Layout::kWeightBytes);
  Share share(problem, blockIdx.x / slices * kWarpgroups + group, gridDim.x / slices * kWarpgroups);
  Halo<kIn, kSlice> halo(problem);
  Planes<kSlice> planes(problem, slice, stage + Layout::kResidualStart);
  FinishWeightCopy();

  int item = -1;
  for (Run run; share.Next(run);) {
    const int first = max(run.z_begin - 1, 0);
    const int last = min(run.z_end, problem.extent[0] - 1);
    halo.Fetch(run, first, true);
    if (run.item != item) {
      planes.FlushMoments(item);
      item = run.item;
      if (halo.HasNorm()) {
        FillNorm(problem, kIn, item, 0.5F, group, norm);
        halo.TakeNorm(norm);
      }
    }
    planes.Start();
    halo.Activate();
    halo.Stage(stage);
    if (first < last) halo.Fetch(run, first + 1, false);

#pragma unroll 1
    for (int z = first; z <= last; ++z) {
      // Plane z is in the stage, and plane z + 1 is on its way to the registers.
      planes.Aim(run, z - 1);
      gpu::SyncWarpgroup(group);
      MultiplyPlane<kIn, kSlice>(planes.sums, stage, weights);
      if (z < last) halo.Activate();
      gpu::WaitForProducts();
      gpu::Pin(planes.sums);
      gpu::SyncWarpgroup(group);
      if (z < last) halo.Stage(stage);
      if (z + 1 < last) halo.Fetch(run, z + 2, false);
      planes.Store();
      planes.Advance();
    }
    if (last < run.z_end) {
      planes.Aim(run, last);
      planes.Store();
    }
  }
  planes.FlushMoments(item);
#endif
}

template <int kIn, int kSlice>
void LaunchCube(const ConvolutionProblem& problem, cudaStream_t stream) {
  using Layout = CubeLayout<kIn, kSlice>;
  static_assert(kSlice == SliceOf({.in = kIn, .out = kSlice == 8 ? 1 : 32}));
  const int slices = CeilDiv(problem.shape.out, kSlice);
  const int teams = std::max(gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount) / slices, 1);
  gpu::Launch(CubeKernel<kIn, kSlice>,
              {dim3(teams * slices), kWarpgroups * gpu::kWarpgroup, Layout::kSharedBytes}, stream,
              problem, slices);
}

}  // namespace

Status CubeOnGpu(const ConvolutionProblem& problem, cudaStream_t stream) {
  const int in = problem.shape.in;
  const auto launch = problem.shape.out == 1 ? LaunchCube<32, 8>
                      : in == 4              ? LaunchCube<4, 32>
                      : in == 32             ? LaunchCube<32, 32>
                      : in == 64             ? LaunchCube<64, 32>
                                             : LaunchCube<128, 16>;
  launch(problem, stream);
  return gpu::LaunchStatus("convolution");
}

}  // namespace stillvox::kernels::convolution
