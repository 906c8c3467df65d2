# The operators as torch.ops.stillvox.*. Shared, so that the server and Python load the same code.
add_library(stillvox_torch SHARED
  attention.cc
  convolution.cc
  group_norm.cc
  library.cc
  sparse_conv.cc
)
stillvox_configure_target(stillvox_torch)
target_link_libraries(stillvox_torch PUBLIC torch::torch PRIVATE stillvox_kernels)
