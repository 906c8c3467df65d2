stillvox_model_sources(
  PARSERS kind.cc
  KERNELS kernels/tile.cc kernels/tile_cpu.cc
  CUDA_KERNELS kernels/tile_gpu.cu
  TORCH denoiser.cc)
