#ifndef STILLVOX_SERVER_MODELS_RUNTIME_NVRTC_H_
#define STILLVOX_SERVER_MODELS_RUNTIME_NVRTC_H_

namespace stillvox {

// Loads the NVRTC of torch's wheels with its builtins, as `import torch` does. TorchScript's fuser,
// some of torch's operators and cuDNN compile kernels at run time. NVRTC then opens its builtins by
// name and has no search path of its own, so that on a host without a CUDA toolkit it may not find
// them. Does nothing in a build without CUDA.
void PreloadNvrtc();

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_RUNTIME_NVRTC_H_
