// Sparse convolution on sm80, as an output-stationary implicit GEMM that gathers its A operand.
// With transposed weights it also gives the gradient of the values.
//
// Tiling. A block computes 256 output rows by 32 or 64 channels, and each of its four warps has 64
// of the rows, so nothing is scattered. A K step is one tap and 32 input channels. A warp skips the
// MMAs of a step if none of its rows has that neighbour.
//
// Pipeline. The kernel map is read two steps ahead. A is gathered one step ahead, from global
// memory straight into fragments, and L1 serves rows that several taps share. The weights run three
// steps ahead, through four cp.async stages.
//
// Shared memory. Only the weights' stages, each (K, N) with padded rows.
#include "kernels/common/fragment.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/cp_async.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/sparse_conv/sm80_launchers.cuh"

namespace stillvox::kernels::sparse {
namespace {

constexpr int kWarps = 4;
constexpr int kFragmentsM = 4;
constexpr int kWarpRows = 16 * kFragmentsM;
constexpr int kTileK = 32;  // Input channels in a step.
constexpr int kStages = 4;

// An odd number of 16-byte vectors in a row keeps ldmatrix free of bank conflicts.
constexpr int PitchBytes(int fragments_n) { return 32 * fragments_n + 16; }

struct KStep {
  __device__ __forceinline__ void Advance(const Shape& shape) {
    channel += kTileK;
    if (channel < shape.fan_in) return;
    channel = 0;
    ++tap;
  }

  int tap = 0;
  int channel = 0;
};

// Lane q of a quad loads channels 8q to 8q + 7 of a K step, and uses them as its columns of two A
// fragments. That permutes K, so a channel's weights must be in this row of a stage.
__device__ __forceinline__ int SharedRowOf(int channel) {
  return channel / 4 % 2 * 16 + channel / 2 % 2 * 8 + channel / 8 * 2 + channel % 2;
}

template <typename T, int kFragmentsN>
__global__ void __launch_bounds__(32 * kWarps, 2)
    Sm80ConvolveKernel(const __grid_constant__ Convolution call) {
  constexpr int kTileN = 16 * kFragmentsN;
  constexpr int kStageBytes = kTileK * PitchBytes(kFragmentsN);
  const Shape& shape = call.shape;
  const int blocks_in_group = CeilDiv(shape.fan_out, kTileN);
  const int group = blockIdx.y / blocks_in_group;
  const int column_in_group = blockIdx.y % blocks_in_group * kTileN;
  const int first_column = group * shape.fan_out + column_in_group;
  const int columns = shape.fan_out - column_in_group;
  const int first_row = (blockIdx.x * kWarps + gpu::WarpIndex()) * kWarpRows;

  // The weights, the map and the gather each run ahead of the MMAs, with a KStep of their own.
  KStep weights_step;
  constexpr int kVectors = kTileN / 8;
  constexpr int kLinesAtOnce = 32 * kWarps / kVectors;
  const int own_channel = threadIdx.x / kVectors;
  const int own_column = threadIdx.x % kVectors * 8;
  // Columns past the end repeat the last ones, and are not stored.
  const T* const own_weights =
      static_cast<const T*>(call.weights) + first_column + min(own_column, columns - 8);
  const uint32_t weight_line = shape.output_channels();
  const auto copy_weights = [&](int stage) {
#pragma unroll
    for (int first = 0; first < kTileK; first += kLinesAtOnce) {
      const int channel = weights_step.channel + first + own_channel;
      const bool live = weights_step.tap < shape.taps && channel < shape.fan_in;
      const uint32_t line = live ? weights_step.tap * shape.fan_in + channel : 0;
      ptx::cp_async_cg_16(
          gpu::DynamicShared() + stage * kStageBytes +
              (SharedRowOf(own_channel) + SharedRowOf(first)) * PitchBytes(kFragmentsN) +
              2 * own_column,
          own_weights + uint64_t{line} * weight_line, live);
    }
    ptx::cp_async_commit_group();
    weights_step.Advance(shape);
  };

  KStep map_step;
  int32_t inputs[kWarpRows / 32];
  const auto read_map = [&] {
#pragma unroll
    for (int i = 0; i < kWarpRows / 32; ++i) {
      const int row = first_row + 32 * i + gpu::LaneIndex();
      const bool exists = map_step.tap < shape.taps && row < shape.output_rows;
      inputs[i] =
          exists ? __ldg(call.input_of + int64_t{map_step.tap} * shape.output_rows + row) : -1;
    }
    map_step.Advance(shape);
  };

  // Returns whether any of the warp's rows has the neighbour.
  KStep gather_step;
  uint4 gathered[2 * kFragmentsM];
  const auto gather = [&] {
    const int channel = gather_step.channel + gpu::LaneIndex() % 4 * 8;
    const char* source = reinterpret_cast<const char*>(static_cast<const T*>(call.values) +
                                                       group * shape.fan_in + channel);
    const uint32_t row_bytes = shape.input_channels() * sizeof(T);
    bool any = false;
#pragma unroll
    for (int i = 0; i < 2 * kFragmentsM; ++i) {
      const int32_t input =
          __shfl_sync(gpu::kFullMask, inputs[i / 4], i % 4 * 8 + gpu::LaneIndex() / 4);
      const bool live = shape.IsInputRow(input) && channel < shape.fan_in;
      const char* vector = source + uint64_t{static_cast<uint32_t>(input)} * row_bytes;
      gathered[i] = live ? __ldg(reinterpret_cast<const uint4*>(vector)) : uint4{};
      any |= live;
    }
    gather_step.Advance(shape);
    return __any_sync(gpu::kFullMask, any);
  };

  read_map();
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) copy_weights(stage);
  bool any_gathered = gather();
  read_map();

  gpu::AccumFragment acc[kFragmentsM][kFragmentsN] = {};
  const char* const lane_weights = gpu::DynamicShared() +
                                   gpu::LdmatrixA::row() * PitchBytes(kFragmentsN) +
                                   16 * gpu::LdmatrixA::vector();
  const int steps = shape.taps * CeilDiv(shape.fan_in, kTileK);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    gpu::OperandFragment rows[2][kFragmentsM];
#pragma unroll
    for (int r = 0; r < kFragmentsM; ++r) {
      const uint4 upper = gathered[2 * r];
      const uint4 lower = gathered[2 * r + 1];
      rows[0][r] = {{upper.x, lower.x, upper.y, lower.y}};
      rows[1][r] = {{upper.z, lower.z, upper.w, lower.w}};
    }
    const bool any = any_gathered;
    any_gathered = gather();
    read_map();
    ptx::cp_async_wait_group<kStages - 2>();
    __syncthreads();
    copy_weights((step + kStages - 1) % kStages);
    if (!any) continue;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int c = 0; c < kFragmentsN; ++c) {
        gpu::OperandFragment weights;
        ptx::ldmatrix_x4<true>(weights.pair, lane_weights + step % kStages * kStageBytes +
                                                 16 * half * PitchBytes(kFragmentsN) + 32 * c);
#pragma unroll
        for (int r = 0; r < kFragmentsM; ++r) gpu::Mma16x16<T>(acc[r][c], rows[half][r], weights);
      }
    }
  }
  ptx::cp_async_wait_group();

  if (const auto* bias = static_cast<const float*>(call.bias)) {
#pragma unroll
    for (int c = 0; c < kFragmentsN; ++c) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int column = 16 * c + gpu::FragmentColumn(gpu::ColumnSlotOf(e));
        const float value = column < columns ? __ldg(bias + first_column + column) : 0;
#pragma unroll
        for (int r = 0; r < kFragmentsM; ++r) acc[r][c].at[e] += value;
      }
    }
  }
#pragma unroll
  for (int r = 0; r < kFragmentsM; ++r) {
    const int row = first_row + 16 * r + gpu::VectorLane::row();
    T* const out = static_cast<T*>(call.out) + row * shape.output_channels() + first_column;
    gpu::StoreFragments(acc[r], out, row < shape.output_rows ? columns : 0);
  }
}

template <typename T, int kFragmentsN>
void Launch(const Convolution& call, cudaStream_t stream) {
  const dim3 blocks(CeilDiv(call.shape.output_rows, kWarps * kWarpRows),
                    call.shape.groups * CeilDiv(call.shape.fan_out, 16 * kFragmentsN));
  gpu::Launch(Sm80ConvolveKernel<T, kFragmentsN>,
              {blocks, 32 * kWarps, kStages * kTileK * PitchBytes(kFragmentsN)}, stream, call);
}

}  // namespace

void Sm80Convolve(const Convolution& call, cudaStream_t stream) {
  gpu::With16BitType(call.shape.type, [&]<typename T>(T) {
    call.shape.fan_out <= 32 ? Launch<T, 2>(call, stream) : Launch<T, 4>(call, stream);
  });
}

}  // namespace stillvox::kernels::sparse
