stillvox_model_sources(
  PARSERS kind.cc
  KERNELS kernels/estimator.cc kernels/estimator_cpu.cc kernels/tile.cc kernels/tile_cpu.cc
  CUDA_KERNELS kernels/estimator_gpu.cu kernels/tile_gpu.cu
  TORCH denoiser.cc sigma_estimator.cc)
