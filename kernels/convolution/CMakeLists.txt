stillvox_operator(SOURCES conditioning.cc convolution.cc convolution_cpu.cc
  CUDA_SOURCES conditioning_gpu.cu cube.cu pointwise.cu)
