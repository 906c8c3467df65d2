// Checks the arguments and hands them to the CPU or the GPU.
#include "kernels/attention/attention.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>

#include "kernels/attention/passes.h"
#include "kernels/attention/window.h"

namespace stillvox::kernels {
namespace {

using std::to_string;

// Leaves room for a tile's overhang in 32-bit voxel indices.
constexpr int64_t kMaxVoxels = int64_t{1} << 30;

Status Error(const std::string& message) { return Status("neighbourhood attention: " + message); }

bool IsEmpty(const AttentionSpec& spec) {
  return spec.batch == 0 || std::ranges::count(spec.extent, 0) > 0;
}

template <typename Pointer>
bool IsUsable(const AttentionSpec& spec, Executor executor, const HeadArray<Pointer>& array) {
  if (array.data == nullptr) return false;
  const int64_t strides =
      array.batch_stride | array.head_stride | array.stride[0] | array.stride[1] | array.stride[2];
  const uintptr_t bits = reinterpret_cast<uintptr_t>(array.data) | strides * SizeOf(spec.type);
  return !executor.cuda || bits % 16 == 0;
}

template <typename... Arrays>
Status CheckArrays(const AttentionSpec& spec, const AttentionInputs& inputs, Executor executor,
                   const Arrays&... arrays) {
#ifndef STILLVOX_WITH_CUDA
  if (executor.cuda) return Error("this build has no CUDA kernels");
#endif
  if ((spec.bias == AttentionBias::kNone) != (inputs.bias == nullptr)) {
    return Error("a bias must be given if and only if the spec names its form");
  }
  const auto usable = [&](const auto&... all) { return (IsUsable(spec, executor, all) && ...); };
  if (!usable(inputs.q, inputs.k, inputs.v, arrays...)) {
    return Error("no array may be null, and on CUDA each row must start on a multiple of 16 bytes");
  }
  return {};
}

}  // namespace

Status CheckAttention(const AttentionSpec& spec) {
  if (spec.batch < 0 || spec.heads < 1) {
    return Error("a batch of " + to_string(spec.batch) + " with " + to_string(spec.heads) +
                 " heads; the batch must not be negative, and there must be a head");
  }
  if (spec.head_size < 8 || spec.head_size > attention::kMaxHeadSize ||
      !std::has_single_bit(static_cast<uint64_t>(spec.head_size))) {
    return Error("head size " + to_string(spec.head_size) + "; it must be 8, 16, 32, 64 or 128");
  }
  int64_t voxels = 1;
  for (int a = 0; a < 3; ++a) {
    const std::string on_axis = std::string(" on the ") + "zyx"[a] + " axis; ";
    const int64_t extent = spec.extent[a];
    const int64_t window = spec.window[a];
    const int64_t dilation = spec.dilation[a];
    if (window < 1 || window > attention::kMaxWindow || window % 2 == 0) {
      return Error("window " + to_string(window) + on_axis + "it must be 1, 3, 5, 7 or 9");
    }
    if (dilation < 1) {
      return Error("dilation " + to_string(dilation) + on_axis + "it must be at least 1");
    }
    if (extent < 0 || extent > kMaxVoxels || voxels * extent > kMaxVoxels) {
      return Error("extent " + to_string(extent) + on_axis + "a volume holds 0 to 2^30 voxels");
    }
    voxels *= extent;
    if (spec.edge == AttentionEdge::kShift && window > 1 && extent / dilation < window) {
      return Error("extent " + to_string(extent) + on_axis + "a shifted window of " +
                   to_string(window) + " at dilation " + to_string(dilation) +
                   " needs at least their product, while a cut window takes any extent");
    }
  }
  return {};
}

Status AttentionForward(const AttentionSpec& spec, const AttentionInputs& inputs,
                        const AttentionOutputs<void>& outputs, Executor executor) {
  if (Status status = CheckAttention(spec); !status.ok() || IsEmpty(spec)) return status;
  if (Status status = CheckArrays(spec, inputs, executor, outputs.out); !status.ok()) return status;
  if (inputs.skip_dead_queries && inputs.key_mask == nullptr) {
    return Error("skipping dead queries needs a mask");
  }
  const attention::ForwardCall call = {spec, inputs, outputs};
#ifdef STILLVOX_WITH_CUDA
  if (executor.cuda) return attention::ForwardOnGpu(call, executor.stream);
#endif
  attention::ForwardOnCpu(call);
  return {};
}

size_t AttentionBackwardWorkspaceBytes([[maybe_unused]] const AttentionSpec& spec,
                                       [[maybe_unused]] Executor executor) {
#ifdef STILLVOX_WITH_CUDA
  if (executor.cuda && CheckAttention(spec).ok() && !IsEmpty(spec)) {
    return attention::BackwardWorkspaceBytesOnGpu(spec);
  }
#endif
  return 0;
}

Status AttentionBackward(const AttentionSpec& spec, const AttentionInputs& inputs,
                         const AttentionOutputs<const void>& outputs,
                         const AttentionGradients& gradients, [[maybe_unused]] void* workspace,
                         Executor executor) {
  if (Status status = CheckAttention(spec); !status.ok() || IsEmpty(spec)) return status;
  if (Status status = CheckArrays(spec, inputs, executor, outputs.out, gradients.out, gradients.q,
                                  gradients.k, gradients.v);
      !status.ok()) {
    return status;
  }
  if (inputs.skip_dead_queries) return Error("only the forward pass can skip dead queries");
  if (outputs.log_sum_exp == nullptr) return Error("the backward pass needs the log-sum-exp");
  if (gradients.bias != nullptr && inputs.bias == nullptr) {
    return Error("a bias gradient needs a bias");
  }
  const attention::BackwardCall call = {spec, inputs, outputs, gradients};
#ifdef STILLVOX_WITH_CUDA
  if (executor.cuda) {
    if (workspace == nullptr) return Error("the backward pass needs a workspace on CUDA");
    return attention::BackwardOnGpu(call, workspace, executor.stream);
  }
#endif
  attention::BackwardOnCpu(call);
  return {};
}

}  // namespace stillvox::kernels
