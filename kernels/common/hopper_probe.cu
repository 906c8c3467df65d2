#include <cuda_runtime.h>

namespace stillvox::kernels {
namespace {

// The driver may load sm_90a code, older code or PTX. The launch bound tells which without a
// launch.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define STILLVOX_PROBE_THREADS 128
#else
#define STILLVOX_PROBE_THREADS 32
#endif

__global__ void __launch_bounds__(STILLVOX_PROBE_THREADS) ProbeKernel() {}

}  // namespace

bool RunsHopperCode() {
  cudaFuncAttributes attributes = {};
  return cudaFuncGetAttributes(&attributes, ProbeKernel) == cudaSuccess &&
         attributes.maxThreadsPerBlock == 128;
}

}  // namespace stillvox::kernels
