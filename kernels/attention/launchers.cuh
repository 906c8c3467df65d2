// The GPU kernels, one launcher each. attention_gpu.cu chooses among them.
#ifndef STILLVOX_KERNELS_ATTENTION_LAUNCHERS_CUH_
#define STILLVOX_KERNELS_ATTENTION_LAUNCHERS_CUH_

#include <cuda_runtime.h>

#include "kernels/attention/passes.h"
#include "kernels/attention/sweep_plan.h"

namespace stillvox::kernels::attention {

struct BackwardWorkspace {
  // Eight bytes a query, with some padding, which the query pass fills for the key pass.
  void* query_scalars;
  // (shares, heads, taps): parts of the bias gradient, in its type.
  void* bias_shares;
};

void SweepForward(const ForwardCall& call, const SweepPlan& plan, cudaStream_t stream);
// Writes a share of the bias gradient for each block.
void SweepQueryGradients(const BackwardCall& call, const SweepPlan& plan,
                         const BackwardWorkspace& workspace, cudaStream_t stream);
void SweepKeyGradients(const BackwardCall& call, const SweepPlan& plan,
                       const BackwardWorkspace& workspace, cudaStream_t stream);

// These need Hopper. Each returns false or 0 if it does not cover the call, and then the workspace
// and the outputs may hold anything.
bool MarchForward(const ForwardCall& call, cudaStream_t stream);
// The shares of the bias gradient that a march writes for each head.
int64_t MarchBiasShares(const AttentionSpec& spec);
bool MarchQueryGradients(const BackwardCall& call, const BackwardWorkspace& workspace,
                         cudaStream_t stream);
bool MarchKeyGradients(const BackwardCall& call, const BackwardWorkspace& workspace,
                       cudaStream_t stream);

constexpr int kPlainBiasShares = 32;

void PlainForward(const ForwardCall& call, cudaStream_t stream);
void PlainBackward(const BackwardCall& call, const BackwardWorkspace& workspace,
                   cudaStream_t stream);

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_LAUNCHERS_CUH_
