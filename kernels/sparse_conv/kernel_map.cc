// Output coordinates and kernel maps: the same steps on the CPU and on the GPU.
#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>

#include "kernels/sparse_conv/coordinate_steps.h"
#include "kernels/sparse_conv/passes.h"
#include "kernels/sparse_conv/simt_kernel_map.h"
#include "kernels/sparse_conv/sparse_conv.h"

namespace stillvox::kernels {
namespace {

using sparse::Error;
using sparse::kMaxRows;
using std::to_string;

constexpr int64_t kLowestCount = 3 * SparseCoordinate::kItems;

template <typename Step>
void Run(const Step& step, int64_t count, [[maybe_unused]] Executor executor) {
  if (count == 0) return;
#ifdef STILLVOX_WITH_CUDA
  if (executor.cuda) return sparse::RunOnGpu(step, count, executor.stream);
#endif
#pragma omp parallel for
  for (int64_t i = 0; i < count; ++i) step(i);
}

void SortUnique(std::span<SparseCoordinate> candidates, SparseCoordinate* outputs,
                int64_t* output_rows, [[maybe_unused]] void* workspace,
                [[maybe_unused]] Executor executor) {
#ifdef STILLVOX_WITH_CUDA
  if (executor.cuda) {
    return sparse::SortUniqueOnGpu(candidates, outputs, output_rows, workspace, executor.stream);
  }
#endif
  std::ranges::sort(candidates, sparse::CoordinateOrder());
  *output_rows = std::unique_copy(candidates.begin(), candidates.end(), outputs) - outputs;
}

// The workspace holds the lowest coordinates, the candidates, and from here what the sort needs.
size_t SortStart(int64_t candidates) {
  return kLowestCount * sizeof(int32_t) +
         CeilDiv<size_t>(candidates * sizeof(SparseCoordinate), 256) * 256;
}

Status CheckCall(const SparseWindow& window, int64_t rows, Executor executor) {
  if (Status status = CheckSparseWindow(window); !status.ok()) return status;
  if (rows > kMaxRows) return Error(to_string(rows) + " rows; there may be at most 2^30");
  return sparse::CheckExecutor(executor);
}

}  // namespace

Status CheckSparseWindow(const SparseWindow& window) {
  for (int a = 0; a < 3; ++a) {
    const std::string on_axis = std::string(" on the ") + "xyz"[a] + " axis; ";
    if (window.kernel[a] < 1 || window.kernel[a] > 16) {
      return Error("kernel size " + to_string(window.kernel[a]) + on_axis + "it must be 1 to 16");
    }
    // This keeps every coordinate that a window can reach within 32 bits.
    constexpr int64_t kMaxStep = 1 << 24;
    const int64_t step = std::max(window.stride[a], window.dilation[a]);
    if (std::min({window.stride[a], window.dilation[a], window.input_stride[a]}) < 1 ||
        step > kMaxStep / window.input_stride[a]) {
      return Error(
          "stride " + to_string(window.stride[a]) + ", dilation " + to_string(window.dilation[a]) +
          " and input stride " + to_string(window.input_stride[a]) + on_axis +
          "each must be at least 1, and either of the first two times the last at most 2^24");
    }
  }
  return {};
}

int64_t MaxStridedRows(const SparseWindow& window, int64_t input_rows) {
  if (!CheckSparseWindow(window).ok()) return 0;
  for (int a = 0; a < 3; ++a) input_rows *= sparse::ProposeOutput::CandidatesOnAxis(window, a);
  return input_rows;
}

size_t StridedCoordinatesWorkspaceBytes(const SparseWindow& window, int64_t input_rows,
                                        [[maybe_unused]] Executor executor) {
  const int64_t candidates = MaxStridedRows(window, input_rows);
  if (candidates > kMaxRows) return 0;
#ifdef STILLVOX_WITH_CUDA
  if (executor.cuda)
    return SortStart(candidates) + sparse::SortUniqueWorkspaceBytesOnGpu(candidates);
#endif
  return SortStart(candidates);
}

Status StridedCoordinates(const SparseWindow& window, std::span<const SparseCoordinate> inputs,
                          SparseCoordinate* outputs, int64_t* output_rows, void* workspace,
                          Executor executor) {
  const int64_t rows = std::ssize(inputs);
  const int64_t count = MaxStridedRows(window, rows);
  if (Status status = CheckCall(window, count, executor); !status.ok()) return status;
  if (rows == 0) {
    Run(sparse::Fill<int64_t>{output_rows, 0}, 1, executor);
    return sparse::StatusOf(executor);
  }
  auto* lowest = static_cast<int32_t*>(workspace);
  auto* candidates = reinterpret_cast<SparseCoordinate*>(lowest + kLowestCount);
  if (!sparse::ProposeOutput::RoundsDown(window)) {
    Run(sparse::Fill<int32_t>{lowest, std::numeric_limits<int32_t>::max()}, kLowestCount, executor);
    Run(sparse::FindLowest{inputs.data(), lowest}, rows, executor);
  }
  Run(sparse::ProposeOutput{window, inputs.data(), rows, lowest, candidates}, count, executor);
  SortUnique({candidates, candidates + count}, outputs, output_rows,
             static_cast<char*>(workspace) + SortStart(count), executor);
  Run(sparse::DropNoItem{outputs, output_rows}, 1, executor);
  return sparse::StatusOf(executor);
}

size_t KernelMapWorkspaceBytes(int64_t input_rows) {
  return sparse::RowTable::SlotsFor(input_rows) * sizeof(int32_t);
}

Status BuildKernelMap(const SparseWindow& window, std::span<const SparseCoordinate> inputs,
                      std::span<const SparseCoordinate> outputs, const KernelMap<int32_t>& map,
                      CoordinateFaults* faults, void* workspace, Executor executor) {
  const int64_t input_rows = std::ssize(inputs);
  const int64_t output_rows = std::ssize(outputs);
  if (Status status = CheckCall(window, std::max(input_rows, output_rows), executor);
      !status.ok()) {
    return status;
  }
  const int64_t slots = sparse::RowTable::SlotsFor(input_rows);
  const int64_t taps = sparse::TapsOf(window);
  const sparse::RowTable table = {inputs.data(), static_cast<int32_t*>(workspace),
                                  static_cast<uint64_t>(slots - 1)};
  Run(sparse::Fill<CoordinateFaults>{faults, {}}, 1, executor);
  Run(sparse::Fill<int32_t>{table.slots, sparse::kAbsent}, slots, executor);
  Run(sparse::Fill<int32_t>{map.output_of, sparse::kAbsent}, taps * input_rows, executor);
  Run(sparse::InsertRow{table, faults}, input_rows, executor);
  Run(sparse::LinkRows{window, table, outputs.data(), input_rows, output_rows, map},
      taps * output_rows, executor);
  return sparse::StatusOf(executor);
}

}  // namespace stillvox::kernels
