stillvox_operator(
  SOURCES kernel_map.cc sparse_conv.cc sparse_conv_cpu.cc
  CUDA_SOURCES simt_forward_backward.cu simt_kernel_map.cu sm80_forward.cu sm80_wgrad.cu)
