stillvox_operator(SOURCES group_norm.cc group_norm_cpu.cc
  CUDA_SOURCES forward.cu forward_resident.cu forward_small.cu forward_small_packed.cu
               backward.cu backward_resident.cu backward_small.cu)
