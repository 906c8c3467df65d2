stillvox_operator(
  SOURCES attention.cc attention_cpu.cc sweep_plan.cc
  CUDA_SOURCES attention_gpu.cu box_copy.cu march_forward.cu march_key_gradients.cu
    march_query_gradients.cu plain.cu sweep_forward.cu sweep_key_gradients.cu
    sweep_query_gradients.cu)
