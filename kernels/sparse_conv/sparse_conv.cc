// Checks the arguments of the convolution and hands them to the CPU or the GPU.
#include "kernels/sparse_conv/sparse_conv.h"

#include <algorithm>
#include <string>

#include "kernels/sparse_conv/passes.h"
#include "kernels/sparse_conv/simt_kernel_map.h"

namespace stillvox::kernels {
namespace sparse {

Status Error(const std::string& message) { return Status("sparse convolution: " + message); }

#ifdef STILLVOX_WITH_CUDA
Status CheckExecutor(Executor) { return {}; }
Status StatusOf(Executor executor) { return executor.cuda ? GpuStatus() : Status(); }
#else
Status CheckExecutor(Executor executor) {
  return executor.cuda ? Error("this build has no CUDA kernels") : Status();
}
Status StatusOf(Executor) { return {}; }
#endif

}  // namespace sparse

namespace {

using sparse::Error;
using std::to_string;

// Calls NAME##OnGpu or NAME##OnCpu.
#ifdef STILLVOX_WITH_CUDA
#define STILLVOX_RUN(NAME, ...)                                     \
  executor.cuda ? sparse::NAME##OnGpu(__VA_ARGS__, executor.stream) \
                : sparse::NAME##OnCpu(__VA_ARGS__)
#else
#define STILLVOX_RUN(NAME, ...) sparse::NAME##OnCpu(__VA_ARGS__)
#endif

Status CheckCall(const SparseConvSpec& spec, const SparseConvInputs& inputs, const void* out,
                 Executor executor) {
  if (Status status = CheckSparseConv(spec); !status.ok()) return status;
  if (inputs.weights == nullptr || (spec.input_rows > 0 && inputs.values == nullptr) ||
      (spec.output_rows > 0 && (inputs.map.input_of == nullptr || out == nullptr))) {
    return Error("the values, the weights, the map and the output must not be null");
  }
  return sparse::CheckExecutor(executor);
}

}  // namespace

Status CheckSparseConv(const SparseConvSpec& spec) {
  const auto [fewest_rows, most_rows] = std::minmax(spec.input_rows, spec.output_rows);
  if (fewest_rows < 0 || most_rows > sparse::kMaxRows) {
    return Error(to_string(spec.input_rows) + " rows to " + to_string(spec.output_rows) +
                 "; there may be 0 to 2^30");
  }
  if (spec.taps < 1 || spec.taps > 4096) {
    return Error(to_string(spec.taps) + " taps; there may be 1 to 4096");
  }
  const auto [fewest, most] = std::minmax(spec.input_channels, spec.output_channels);
  if (spec.groups < 1 || fewest < 1 || most > 16384 || fewest % spec.groups != 0 ||
      most % spec.groups != 0) {
    return Error(to_string(spec.input_channels) + " channels to " +
                 to_string(spec.output_channels) + " in " + to_string(spec.groups) +
                 " groups; both must be from 1 to 16384, and multiples of the number of groups");
  }
  return {};
}

Status SparseConvForward(const SparseConvSpec& spec, const SparseConvInputs& inputs, void* out,
                         Executor executor) {
  if (Status status = CheckCall(spec, inputs, out, executor); !status.ok()) return status;
  const sparse::Convolution call = {sparse::Shape(spec), inputs.values,       inputs.weights,
                                    inputs.bias,         inputs.map.input_of, out};
  if (spec.output_rows > 0) STILLVOX_RUN(Convolve, call);
  return sparse::StatusOf(executor);
}

// The workspace holds the reversed weights first, and the partial sums of each gradient later.
size_t SparseConvBackwardWorkspaceBytes(const SparseConvSpec& spec) {
  if (!CheckSparseConv(spec).ok()) return 0;
  const sparse::Shape shape(spec);
  return shape.splits() * shape.weight_count() * std::max(SizeOf(spec.type), 4);
}

Status SparseConvBackward(const SparseConvSpec& spec, const SparseConvInputs& inputs,
                          const SparseConvGradients& gradients, void* workspace,
                          Executor executor) {
  if (Status status = CheckCall(spec, inputs, gradients.out, executor); !status.ok()) return status;
  if (workspace == nullptr) return Error("the backward pass needs a workspace");
  const sparse::Shape shape(spec);
  if (gradients.values != nullptr && spec.input_rows > 0) {
    if (inputs.map.output_of == nullptr) return Error("the values' gradient needs the whole map");
    const sparse::Convolution call = {shape.Reversed(), gradients.out,        workspace,
                                      nullptr,          inputs.map.output_of, gradients.values};
    STILLVOX_RUN(ReverseWeights, shape, inputs.weights, workspace);
    STILLVOX_RUN(Convolve, call);
  }
  const sparse::ParameterGradients call = {
      shape,          inputs.values, gradients.out, inputs.map.input_of, gradients.weights,
      gradients.bias, workspace};
  STILLVOX_RUN(SumGradients, call);
  return sparse::StatusOf(executor);
}

}  // namespace stillvox::kernels
