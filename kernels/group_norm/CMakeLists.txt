stillvox_operator(
  SOURCES group_norm.cc group_norm_cpu.cc
  CUDA_SOURCES simt_forward.cu simt_forward_per_group.cu simt_backward.cu
    sm80_forward_per_group.cu sm80_forward_persistent.cu
    sm80_backward_per_group.cu sm80_backward_persistent.cu)
