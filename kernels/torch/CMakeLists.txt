# The operators as torch.ops.stillvox.*. Shared, so that the server and Python load the same code.
add_library(stillvox_torch SHARED
  attention.cc
  convolution.cc
  group_norm.cc
  library.cc
  old_runtimes.cc
  sparse_conv.cc
)
stillvox_configure_target(stillvox_torch)
# The static libgcc gives it the float16 conversions, which a system's shared one has only from GCC 12.
target_link_libraries(stillvox_torch PUBLIC torch::torch PRIVATE stillvox_kernels gcc)
