# Two libraries of their own, so that the server's core needs neither CUDA nor the other operators.
# Neither fuses a product with a sum, and so both give the same bits.
stillvox_library(stillvox_cpu_queue SOURCES cpu_queue.cc)
target_compile_options(stillvox_cpu_queue PRIVATE -O3 -fno-trapping-math -ffp-contract=off)
if(STILLVOX_CUDA)
  stillvox_library(stillvox_cuda_queue CUDA_SOURCES cuda_queue.cu)
  target_compile_options(stillvox_cuda_queue PRIVATE --fmad=false)
endif()
