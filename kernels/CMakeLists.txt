# The operators, on pointers and a stream. Each operator's folder adds its sources.
if(STILLVOX_CUDA)
  add_compile_definitions(STILLVOX_WITH_CUDA)
endif()
add_library(stillvox_kernels STATIC)
stillvox_configure_target(stillvox_kernels)
target_link_libraries(stillvox_kernels PRIVATE gomp)
# The -fno flags change no result; without them loops that hold a comparison or a root stay scalar.
target_compile_options(stillvox_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-O3;-fopenmp;-fno-trapping-math;-fno-math-errno>")

# stillvox_operator(SOURCES file... CUDA_SOURCES file...)
function(stillvox_operator)
  cmake_parse_arguments(arg "" "" "SOURCES;CUDA_SOURCES" ${ARGN})
  target_sources(stillvox_kernels PRIVATE ${arg_SOURCES})
  if(STILLVOX_CUDA)
    target_sources(stillvox_kernels PRIVATE ${arg_CUDA_SOURCES})
  endif()
endfunction()

stillvox_operator(SOURCES common/hopper.cc CUDA_SOURCES common/hopper_probe.cu)
add_subdirectory(attention)
add_subdirectory(convolution)
add_subdirectory(group_norm)
add_subdirectory(sparse_conv)
add_subdirectory(volume)
add_subdirectory(winograd)

add_subdirectory(torch)
