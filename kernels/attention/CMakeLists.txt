stillvox_operator(
  SOURCES attention.cc attention_cpu.cc sm80_plan.cc
  CUDA_SOURCES attention_gpu.cu simt_forward_backward.cu
    sm80_forward.cu sm80_backward_dq.cu sm80_backward_dkdv.cu
    sm90_forward.cu sm90_backward_dq.cu sm90_backward_dkdv.cu sm90_tensor_map.cu)
