// The convolutions whose windows do not overlap, on Hopper: 1x1x1, and 2x2x2 down and up.
//
// Each is a matrix product with a row for each coarse voxel, and memory sets its pace. A warpgroup
// loads a patch straight into the registers that its products read, and stores from those that
// they write. Only the weights and the bias are in shared memory.
#include "kernels/common/launch.cuh"
#include "kernels/convolution/passes.h"
#include "kernels/convolution/stages.cuh"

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

// A strip is 32 values of a row, of which a lane has a piece of 8.
constexpr int kStrip = 32;
constexpr int kOperandBytes = kPointOutputs * kDepth * 2;

// Where a lane's pieces are in an array of kChannels. In a fine array a row is eight voxels.
template <int kChannels, bool kFine>
class Rows {
 public:
  __device__ __forceinline__ Rows(const ConvolutionProblem& problem, const Run& run, int z)
      : line_(kScale * problem.extent[2] * kChannels), plane_(kScale * problem.extent[1] * line_) {
    start_ = int64_t{run.item * problem.extent[0] + z} * kScale * plane_ +
             kScale * ((run.y + Place::y()) * line_ + (run.x + Place::x()) * kChannels) +
             Place::quarter() * 8;
  }

  __device__ __forceinline__ int64_t At(int h, int strip) const {
    const int line = strip * kStrip / (kScale * kChannels);
    return start_ + (line / 2 * plane_ + (line % 2 + kScale * h) * line_) +
           strip * kStrip % (kScale * kChannels);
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
  // A pass holds these many strips of the input and products of the output in registers.
  static constexpr int kStrips = std::min(Layout::kColumns, 128) / kStrip;
  static constexpr int kProducts = kKind == Kind::kDown ? kOut / kPointOutputs : 1;
  static constexpr int kInputPasses = Layout::kColumns / kStrip / kStrips;
  static constexpr int kOutputPasses = Layout::kRows / kPointOutputs / kProducts;
  static constexpr int kSlices = kOut <= 128 ? kOut / kStrip : 0;
  using Sums = float[kProducts][kPointOutputs / 2];

 public:
  __device__ __forceinline__ Pointwise(const ConvolutionProblem& problem, const Affine* norm)
      : problem_(problem), norm_(norm) {}

  __device__ __forceinline__ void Compute(const Run& run, int z) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      live_[h] = IsLive(problem_, run.item, z, run.y + Place::y() + h, run.x + Place::x());
      stored_ += live_[h] ? Layout::kRows / kOut : 0;
    }
    const Rows<kIn, kKind == Kind::kDown> inputs(problem_, run, z);
    const Rows<kOut, kKind == Kind::kUp> outputs(problem_, run, z);
    const auto* residuals = static_cast<const __half*>(problem_.residual);
#pragma unroll
    for (int pass = 0; pass < kOutputPasses; ++pass) {
      const int first_strip = 2 * pass * kProducts;
      Piece<8> residual[2 * kProducts][2];
#pragma unroll
      for (int i = 0; i < 4 * kProducts; ++i) {
        residual[i / 2][i % 2] =
            LoadPiece<8>(residuals + outputs.At(i % 2, first_strip + i / 2),
                         kKind != Kind::kDown && residuals != nullptr && live_[i % 2]);
      }
      Sums sums;
      StartFromBias(sums, first_strip);
#pragma unroll
      for (int part = 0; part < kInputPasses; ++part) {
        if (pass == 0) Load(inputs, part * kStrips);
        Multiply(sums, pass * kProducts, part * kStrips);
      }
#pragma unroll
      for (int i = 0; i < 2 * kProducts; ++i) {
        float partial[4] = {};
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          __half* target = static_cast<__half*>(problem_.y) + outputs.At(h, first_strip + i);
          float* strip = sums[i / 2] + i % 2 * 16;
          if (kKind != Kind::kDown) AddResidual(strip, h, residual[i][h]);
          if (live_[h]) StoreVoxel<8>(strip, h, target, partial);
        }
        if constexpr (kSlices > 0) moments_[(first_strip + i) % kSlices].Add(partial);
      }
    }
  }

  __device__ __forceinline__ void FlushMoments(int item) {
    if (problem_.moments == nullptr || item < 0) return;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      moments_[slice].Flush(problem_.moments + (item * kOut + slice * kStrip) / kQuad, stored_);
    }
    stored_ = 0;
  }

 private:
  __device__ __forceinline__ static void StartFromBias(Sums& sums, int first_strip) {
    const auto* bias = reinterpret_cast<const float4*>(gpu::DynamicShared() + Layout::kWeightBytes);
#pragma unroll
    for (int i = 0; i < 4 * kProducts; ++i) {
      const float4 four = bias[(first_strip + i / 2) * 8 + Place::quarter() * 2 + i % 2];
      const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        sums[i / 4][i / 2 % 2 * 16 + SumIndex(e / 4, i % 2 * 4 + e % 4)] = values[e % 4];
      }
    }
  }

  template <typename Inputs>
  __device__ __forceinline__ void Load(const Inputs& inputs, int first_strip) {
    const auto* x = static_cast<const __half*>(problem_.x);
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      pieces_[i / 2][i % 2] = LoadPiece<8>(x + inputs.At(i % 2, first_strip + i / 2), live_[i % 2]);
    }
    if (kKind == Kind::kPoint && problem_.norm.moments != nullptr) Normalise();
  }

  __device__ __forceinline__ void Normalise() {
#pragma unroll
    for (int i = 0; i < 4 * kStrips; ++i) {
      const float4 norms =
          reinterpret_cast<const float4*>(norm_)[i / 4 * 16 + Place::quarter() * 4 + i % 4];
#pragma unroll
      for (Piece<8>& piece : pieces_[i / 4]) {
        const float2 pair = piece.Pair(i % 4);
        piece.pairs[i % 4] =
            gpu::PackPair<__half>(fmaf(norms.x, pair.x, norms.y), fmaf(norms.z, pair.y, norms.w));
      }
    }
  }

  __device__ __forceinline__ void Multiply(Sums& sums, int first_product, int first_strip) {
    const auto weights = gpu::SharedMatrix::At(gpu::DynamicShared(), kOperandBytes / 2, 128);
#pragma unroll
    for (auto& product : sums) gpu::Pin(product);
    gpu::BeginProducts();
#pragma unroll
    for (int step = 0; step < 2 * kStrips; ++step) {
      const uint32_t* upper = pieces_[step / 2][0].pairs + step % 2 * 2;
      const uint32_t* lower = pieces_[step / 2][1].pairs + step % 2 * 2;
#pragma unroll
      for (int p = 0; p < kProducts; ++p) {
        const int operand =
            (first_product + p) * Layout::kColumns / kDepth + 2 * first_strip + step;
        gpu::Wgmma(sums[p], {upper[0], lower[0], upper[1], lower[1]},
                   weights.Moved(operand * kOperandBytes));
      }
    }
    gpu::CommitProducts();
    gpu::WaitForProducts();
#pragma unroll
    for (auto& product : sums) gpu::Pin(product);
  }

  const ConvolutionProblem& problem_;
  const Affine* norm_;
  bool live_[2];
  Piece<8> pieces_[kStrips][2];
  MomentSums<8> moments_[std::max(kSlices, 1)];
  int stored_ = 0;
};

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <Kind kKind, int kIn, int kOut>
__global__ void __launch_bounds__(PointwiseLayout<kKind, kIn, kOut>::kWarpgroups* gpu::kWarpgroup,
                                  1)
    PointwiseKernel(const __grid_constant__ ConvolutionProblem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Layout = PointwiseLayout<kKind, kIn, kOut>;
  const int group = gpu::WarpgroupIndex();
  char* const shared = gpu::DynamicShared();
  auto* const norm = reinterpret_cast<Affine*>(shared + Layout::kNormStart) + group * kIn;
  StartWeightCopy(shared, problem.weight, Layout::kWeightBytes);
  for (int row = threadIdx.x; row < Layout::kRows; row += blockDim.x) {
    reinterpret_cast<float*>(shared + Layout::kWeightBytes)[row] =
        problem.bias == nullptr ? 0 : problem.bias[row];
  }
  Share share(problem, blockIdx.x * Layout::kWarpgroups + group, gridDim.x * Layout::kWarpgroups);
  Pointwise<kKind, kIn, kOut> worker(problem, norm);
  FinishWeightCopy();

  int item = -1;
  for (Run run; share.Next(run);) {
    if (run.item != item) {
      worker.FlushMoments(item);
      item = run.item;
      if (kKind == Kind::kPoint && problem.norm.moments != nullptr) {
        FillNorm(problem, kIn, item, 1, group, norm);
      }
    }
#pragma unroll 1
    for (int z = run.z_begin; z < run.z_end; ++z) worker.Compute(run, z);
  }
  worker.FlushMoments(item);
#endif
}

template <Kind kKind, int kIn, int kOut>
void LaunchIfFits(const ConvolutionProblem& problem, cudaStream_t stream) {
  using Layout = PointwiseLayout<kKind, kIn, kOut>;
  if (problem.shape.kind != kKind || problem.shape.in != kIn || problem.shape.out != kOut) return;
  gpu::Launch(PointwiseKernel<kKind, kIn, kOut>,
              {dim3(gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount)),
               Layout::kWarpgroups * gpu::kWarpgroup, Layout::kSharedBytes},
              stream, problem);
}

// The layers of a level that is kWidth wide.
template <int kWidth>
void LaunchAtWidth(const ConvolutionProblem& problem, cudaStream_t stream) {
  LaunchIfFits<Kind::kDown, kWidth / 2, kWidth>(problem, stream);
  LaunchIfFits<Kind::kPoint, kWidth, kWidth>(problem, stream);
  LaunchIfFits<Kind::kPoint, kWidth, 3 * kWidth>(problem, stream);
  LaunchIfFits<Kind::kUp, kWidth, kWidth / 2>(problem, stream);
}

}  // namespace

Status PointwiseOnGpu(const ConvolutionProblem& problem, cudaStream_t stream) {
  LaunchAtWidth<64>(problem, stream);
  LaunchAtWidth<128>(problem, stream);
  return gpu::LaunchStatus("convolution");
}

}  // namespace stillvox::kernels::convolution
