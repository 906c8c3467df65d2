// The accumulators and the epilogue of the sm90 3x3x3 kernels.
#ifndef STILLVOX_KERNELS_CONVOLUTION_SM90_OUTPUT_PLANES_CUH_
#define STILLVOX_KERNELS_CONVOLUTION_SM90_OUTPUT_PLANES_CUH_

#include <algorithm>

#include "kernels/common/cuda_support.cuh"
#include "kernels/convolution/prologue_epilogue.cuh"

namespace stillvox::kernels::convolution {

// The persistent blocks of a launch: one for each SM, and as many for every N tile.
inline dim3 BlocksFor(int n_tiles) {
  return std::max(gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount) / n_tiles, 1) * n_tiles;
}

// A thread's accumulators for three consecutive output planes of one N tile. With kScaled, their
// unit is the `scale` of FP8 weights.
template <int kTileN, bool kScaled = false>
class OutputPlanes {
  static constexpr int kChannels = kTileN / 4;
  static constexpr int kPerPlane = kTileN / 2;
  // An N tile of 8 is the padding of a single output channel.
  static constexpr bool kSingle = kTileN == 8;
  static constexpr int kStored = kSingle ? 4 : kChannels;

 public:
  __device__ __forceinline__ OutputPlanes(const ConvolutionProblem& problem, int n_tile,
                                          float scale = 1)
      : problem_(problem), n_tile_(n_tile), scale_(scale) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      bias_[c] = problem.bias == nullptr ? 0 : problem.bias[kSingle ? 0 : channel() + c];
      if (kScaled) bias_[c] /= scale;
    }
  }

  __device__ __forceinline__ void Start(const WorkTile& tile) {
    const auto [depth, height, width] = problem_.extent;
    const int line = (tile.item * depth + tile.z_begin) * height + tile.y + AccumCoordinate::y();
    at_ = int64_t{line * width + tile.x + AccumCoordinate::x()} * problem_.shape.out + channel();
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

  // Stores the earliest plane as plane `z`; each of the tile's planes must come in turn. The
  // residual's patch is `staged` as (y, x, kTileN) in shared memory, or else read from its array.
  template <bool kStaged>
  __device__ __forceinline__ void Store(const WorkTile& tile, int z, const char* staged = nullptr) {
    if (z == tile.z_begin || StartsBrick(problem_.mask, z)) {
      const int y = tile.y + AccumCoordinate::y();
      const int x = tile.x + AccumCoordinate::x();
      live_ = IsLive(problem_, tile.item, z, y, x) | IsLive(problem_, tile.item, z, y + 1, x) << 1;
    }
    const int line = problem_.extent[2] * problem_.shape.out;
    auto* y = static_cast<__half*>(problem_.y) + at_;
    const auto* residual = static_cast<const __half*>(problem_.residual);
    if constexpr (kSingle) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if ((live_ >> h & 1) == 0 || AccumCoordinate::quarter() != 0) continue;
        y[h * line] =
            acc[AccumIndex(h, 0)] + (residual ? __half2float(residual[at_ + h * line]) : 0);
      }
    } else {
      if (residual != nullptr) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const int vector = (AccumCoordinate::y() + h) * 4 * kPatch + gpu::LaneIndex();
          const HalfVector<kChannels> values =
              kStaged ? reinterpret_cast<const HalfVector<kChannels>*>(staged)[vector]
                      : LoadVector<kChannels>(residual + at_ + h * line, live_ >> h & 1);
          Rescale(h);
          AddResidual(acc, h, values);
        }
      } else {
        Rescale(0);
        Rescale(1);
      }
      float partial[kChannels / 2] = {};
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if (live_ >> h & 1) StoreVoxel<kChannels>(acc, h, y + h * line, partial);
      }
      stored_ += __popc(live_);
      moments_.Add(partial);
    }
    at_ += problem_.extent[1] * line;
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
  __device__ __forceinline__ void Rescale(int h) {
#pragma unroll
    for (int c = 0; kScaled && c < kChannels; ++c) acc[AccumIndex(h, c)] *= scale_;
  }

  __device__ __forceinline__ int channel() const {
    return n_tile_ * kTileN + AccumCoordinate::quarter() * kChannels;
  }

  const ConvolutionProblem& problem_;
  const int n_tile_;
  const float scale_;
  float bias_[kChannels];
  // Of this thread's first value in the next plane to be stored.
  int64_t at_;
  int live_;
  MomentSums<kStored> moments_;
  int stored_ = 0;
};

}  // namespace stillvox::kernels::convolution

#endif  // STILLVOX_KERNELS_CONVOLUTION_SM90_OUTPUT_PLANES_CUH_
