#include "kernels/convolution/conditioning.h"

#include "kernels/convolution/passes.h"

namespace stillvox::kernels {

Status Condition(const Conditioning& problem, Executor executor) {
  const int64_t count = problem.items * problem.second.outputs;
  if (executor.cuda && count > 0) {
#ifdef STILLVOX_WITH_CUDA
    return convolution::ConditionOnGpu(problem, executor.stream);
#else
    return Status("conditioning: this build has no CUDA");
#endif
  }
  for (int64_t i = 0; i < count; ++i) problem.Compute(i);
  return {};
}

}  // namespace stillvox::kernels
