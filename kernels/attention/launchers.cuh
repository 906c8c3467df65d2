// The GPU kernels, one launcher each. attention_gpu.cu chooses among them.
#ifndef STILLVOX_KERNELS_ATTENTION_LAUNCHERS_CUH_
#define STILLVOX_KERNELS_ATTENTION_LAUNCHERS_CUH_

#include <cuda_runtime.h>

#include "kernels/attention/passes.h"
#include "kernels/attention/sm80_plan.h"

namespace stillvox::kernels::attention {

struct BackwardWorkspace {
  // Eight bytes a query, with some padding, which the dQ pass fills for the dK/dV pass.
  void* softmax_stats;
  // (partials, heads, taps): partial sums of the bias gradient, in its type.
  void* bias_partials;
};

void Sm80Forward(const ForwardCall& call, const Sm80Plan& plan, cudaStream_t stream);
// Writes one partial sum of the bias gradient for each block.
void Sm80BackwardDq(const BackwardCall& call, const Sm80Plan& plan,
                    const BackwardWorkspace& workspace, cudaStream_t stream);
void Sm80BackwardDkDv(const BackwardCall& call, const Sm80Plan& plan,
                      const BackwardWorkspace& workspace, cudaStream_t stream);

// These need Hopper. Each returns false or 0 if it does not cover the call, and then the workspace
// and the outputs may hold anything.
bool Sm90Forward(const ForwardCall& call, cudaStream_t stream);
// How many partial sums of the bias gradient Sm90BackwardDq writes for each head.
int64_t Sm90BiasPartials(const AttentionSpec& spec);
bool Sm90BackwardDq(const BackwardCall& call, const BackwardWorkspace& workspace,
                    cudaStream_t stream);
bool Sm90BackwardDkDv(const BackwardCall& call, const BackwardWorkspace& workspace,
                      cudaStream_t stream);

constexpr int kSimtBiasPartials = 32;

void SimtForward(const ForwardCall& call, cudaStream_t stream);
void SimtBackward(const BackwardCall& call, const BackwardWorkspace& workspace,
                  cudaStream_t stream);

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_LAUNCHERS_CUH_
