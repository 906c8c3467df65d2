// The gradient of the weights on sm80: for each tap, the gathered inputs, transposed, times the
// output's gradient. The rows are the GEMM's K.
//
// Tiling. Split-K: a block sums 64x64 weights of one tap over one range of rows, and each of its
// four warps has 32x32. A later kernel adds the splits in a fixed order.
//
// Pipeline. Three cp.async stages of 64 rows each, with the kernel map read one stage further
// ahead.
//
// Shared memory. In a stage, each row has its 64 inputs, then its 64 gradients, then 16 bytes of
// padding against bank conflicts.
#include <utility>

#include "kernels/common/fragment.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/cp_async.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/sparse_conv/sm80_launchers.cuh"

namespace stillvox::kernels::sparse {
namespace {

constexpr int kThreads = 128;
constexpr int kTileMN = 64;
constexpr int kTileK = 64;  // Rows in a stage.
constexpr int kStages = 3;
constexpr int kPitchBytes = 4 * kTileMN + 16;
constexpr int kStageBytes = kTileK * kPitchBytes;
constexpr int kVectors = kTileMN / 8;
constexpr int kRowsAtOnce = kThreads / kVectors;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    Sm80WgradKernel(const __grid_constant__ ParameterGradients call) {
  const Shape& shape = call.shape;
  int block = blockIdx.x;
  const auto take = [&](int base) { return std::exchange(block, block / base) % base; };
  const int tap = take(shape.taps);
  const int first_in = take(CeilDiv(shape.fan_in, kTileMN)) * kTileMN;
  const int first_out = take(CeilDiv(shape.fan_out, kTileMN)) * kTileMN;
  const int group = block;
  const SplitRows rows(shape, blockIdx.y, gridDim.y);

  const int column = threadIdx.x % kVectors * 8;
  const bool has_in = first_in + column < shape.fan_in;
  const bool has_out = first_out + column < shape.fan_out;
  const T* const values = static_cast<const T*>(call.values);
  const T* const d_out = static_cast<const T*>(call.out_gradient);
  int next_row = rows.begin + threadIdx.x / kVectors;
  int32_t inputs[kTileK / kRowsAtOnce];
  const auto read_map = [&] {
#pragma unroll
    for (int i = 0; i < kTileK / kRowsAtOnce; ++i) {
      const int row = next_row + i * kRowsAtOnce;
      inputs[i] =
          row < rows.end ? __ldg(call.input_of + int64_t{tap} * shape.output_rows + row) : -1;
    }
  };
  const auto copy_rows = [&](int stage) {
#pragma unroll
    for (int i = 0; i < kTileK / kRowsAtOnce; ++i, next_row += kRowsAtOnce) {
      char* line = gpu::DynamicShared() + stage * kStageBytes + 2 * column +
                   (threadIdx.x / kVectors + i * kRowsAtOnce) * kPitchBytes;
      const bool live_in = shape.IsInputRow(inputs[i]) && has_in;
      const bool live_out = shape.IsInputRow(inputs[i]) && has_out;
      const int64_t in = inputs[i] * shape.input_channels() + group * shape.fan_in + first_in;
      const int64_t out = next_row * shape.output_channels() + group * shape.fan_out + first_out;
      ptx::cp_async_cg_16(line, values + (live_in ? in + column : 0), live_in);
      ptx::cp_async_cg_16(line + 2 * kTileMN, d_out + (live_out ? out + column : 0), live_out);
    }
    ptx::cp_async_commit_group();
    read_map();
  };

  read_map();
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) copy_rows(stage);
  const int warp_in = gpu::WarpIndex() / 2 * 32;
  const int warp_out = gpu::WarpIndex() % 2 * 32;
  gpu::AccumFragment acc[2][2] = {};
#pragma unroll 1
  for (int step = 0; step < CeilDiv(rows.end - rows.begin, kTileK); ++step) {
    ptx::cp_async_wait_group<kStages - 2>();
    __syncthreads();
    copy_rows((step + kStages - 1) % kStages);
    // Tensor cores truncate as they accumulate, so a long sum is carried in ordinary additions.
    gpu::AccumFragment stage_acc[2][2] = {};
#pragma unroll
    for (int first = 0; first < kTileK; first += 16) {
      const char* lines = gpu::DynamicShared() + step % kStages * kStageBytes + first * kPitchBytes;
      gpu::OperandFragment in[2];
      gpu::OperandFragment out[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::ldmatrix_x4<true>(in[i].pair, lines + gpu::LdmatrixB::row() * kPitchBytes +
                                               2 * (warp_in + 16 * i) +
                                               16 * gpu::LdmatrixB::vector());
        ptx::ldmatrix_x4<true>(out[i].pair, lines + gpu::LdmatrixA::row() * kPitchBytes +
                                                2 * (kTileMN + warp_out + 16 * i) +
                                                16 * gpu::LdmatrixA::vector());
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) gpu::Mma16x16<T>(stage_acc[i / 2][i % 2], in[i / 2], out[i % 2]);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i)
      acc[i / 16][i / 8 % 2].at[i % 8] += stage_acc[i / 16][i / 8 % 2].at[i % 8];
  }
  ptx::cp_async_wait_group();

  float* const partial = static_cast<float*>(call.partials) + blockIdx.y * shape.weight_count();
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int in = first_in + warp_in + i / 16 * 16 + gpu::FragmentRow(gpu::RowHalfOf(i % 8));
    const int out =
        first_out + warp_out + i / 8 % 2 * 16 + gpu::FragmentColumn(gpu::ColumnSlotOf(i % 8));
    if (in >= shape.fan_in || out >= shape.fan_out) continue;
    partial[(tap * shape.fan_in + in) * shape.output_channels() + group * shape.fan_out + out] =
        acc[i / 16][i / 8 % 2].at[i % 8];
  }
}

}  // namespace

void Sm80Wgrad(const ParameterGradients& call, cudaStream_t stream) {
  const Shape& shape = call.shape;
  const dim3 blocks(
      shape.taps * CeilDiv(shape.fan_in, kTileMN) * CeilDiv(shape.fan_out, kTileMN) * shape.groups,
      shape.splits());
  gpu::With16BitType(shape.type, [&]<typename T>(T) {
    gpu::Launch(Sm80WgradKernel<T>, {blocks, kThreads, kStages * kStageBytes}, stream, call);
  });
}

}  // namespace stillvox::kernels::sparse
