stillvox_operator(SOURCES estimator.cc estimator_cpu.cc tile.cc tile_cpu.cc
  CUDA_SOURCES estimator_gpu.cu tile_gpu.cu)
