// 3D neighbourhood attention: each voxel attends to a window of voxels around it.
//
//   logit[query, key] = q[query] . k[key] / sqrt(head_size) + bias[head, query, key]
//   out[query]        = sum over the window's live keys of softmax(logit) * v[key]
//
// A query with no live key gives zeros. Softmax and sums are in float (double for double input).
// Every result is the same bits on every run, and an item's output and input gradients do not
// depend on the rest of the batch. The functions keep no state, so any thread may call them.
#ifndef STILLVOX_KERNELS_ATTENTION_ATTENTION_H_
#define STILLVOX_KERNELS_ATTENTION_ATTENTION_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/common/types.h"

namespace stillvox::kernels {

// What a window does at a face of the volume.
enum class AttentionEdge {
  kShift,  // It slides inwards and keeps its size, so an axis must be at least window * dilation.
  kCut,    // It stays centred and loses the keys outside.
};

// How the bias is indexed. It is contiguous, x fastest, in float (double for double input).
enum class AttentionBias {
  kNone,
  kSlot,      // (heads, wz, wy, wx), by the key's place in the window.
  kRelative,  // (heads, 2wz-1, 2wy-1, 2wx-1), by (key - query) / dilation + window - 1.
};

// Triples are in the order z, y, x.
struct AttentionSpec {
  DataType type = DataType::kFloat32;
  int64_t batch = 0;
  int64_t heads = 0;
  std::array<int64_t, 3> extent = {};
  int64_t head_size = 0;               // 8, 16, 32, 64 or 128.
  std::array<int64_t, 3> window = {};  // Odd, from 1 to 9.
  std::array<int64_t, 3> dilation = {1, 1, 1};
  AttentionEdge edge = AttentionEdge::kShift;
  AttentionBias bias = AttentionBias::kNone;
};

// A (batch, heads, z, y, x, head_size) array whose last axis is contiguous. Strides count elements.
// On CUDA, every row of head_size elements must start on a multiple of 16 bytes.
template <typename Pointer>
struct HeadArray {
  Pointer data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  std::array<int64_t, 3> stride = {};
};

struct AttentionInputs {
  HeadArray<const void*> q;
  HeadArray<const void*> k;
  HeadArray<const void*> v;
  const void* bias = nullptr;
  // Optional, contiguous (batch, z, y, x). Where it is zero, k and v may hold anything.
  const uint8_t* key_mask = nullptr;
  // For the forward pass with a key mask: the queries are dead where the keys are. There q too may
  // hold anything, and the outputs may be left as they were or set to anything. Regions with no
  // live query take next to no time.
  bool skip_dead_queries = false;
};

// `Void` is void where they are written, and const void where they are read.
template <typename Void>
struct AttentionOutputs {
  HeadArray<Void*> out;
  // Contiguous (batch, heads, z, y, x); +infinity where no key is live. The backward pass needs it,
  // and the forward pass skips it if it is null. In float, its rounding would be the largest error
  // in the gradients of large logits.
  std::conditional_t<std::is_const_v<Void>, const double, double>* log_sum_exp = nullptr;
};

struct AttentionGradients {
  HeadArray<const void*> out;  // The gradient that flows in. The others are overwritten.
  HeadArray<void*> q;
  HeadArray<void*> k;
  HeadArray<void*> v;
  void* bias = nullptr;  // Optional.
};

// Whether the operator supports `spec`. Both passes check this themselves.
Status CheckAttention(const AttentionSpec& spec);

// Outputs must not overlap inputs.
Status AttentionForward(const AttentionSpec& spec, const AttentionInputs& inputs,
                        const AttentionOutputs<void>& outputs, Executor executor);

// The size of AttentionBackward's workspace, which must be aligned to 16 bytes.
size_t AttentionBackwardWorkspaceBytes(const AttentionSpec& spec, Executor executor);

// `outputs` is what AttentionForward wrote for the same spec and inputs. With no voxels, nothing
// is written.
Status AttentionBackward(const AttentionSpec& spec, const AttentionInputs& inputs,
                         const AttentionOutputs<const void>& outputs,
                         const AttentionGradients& gradients, void* workspace, Executor executor);

}  // namespace stillvox::kernels

#endif  // STILLVOX_KERNELS_ATTENTION_ATTENTION_H_
