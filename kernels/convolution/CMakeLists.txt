stillvox_operator(SOURCES conditioning.cc convolution.cc convolution_cpu.cc
  CUDA_SOURCES simt_conditioning.cu sm80_conv3d_forward.cu sm80_head_forward.cu
    sm80_pointwise_forward.cu sm90_conv3d_forward.cu sm90_pointwise_forward.cu
    sm90_stem_forward.cu)
