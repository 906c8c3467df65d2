# The parsers see no torch, so that they can be fuzzed on their own.
stillvox_library(stillvox_model_files
  SOURCES manifest.cc
  PUBLIC absl::statusor absl::strings nlohmann_json::nlohmann_json)

# The kernels that belong to one model. They are compiled as those of kernels/ are.
stillvox_library(stillvox_model_kernels PUBLIC stillvox_kernels PRIVATE gomp)
target_compile_options(stillvox_model_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-O3;-fopenmp;-fno-trapping-math;-fno-math-errno>")

stillvox_library(stillvox_models
  PUBLIC stillvox_model_files
  PRIVATE stillvox_cpu_queue stillvox_model_kernels stillvox_torch ZLIB::ZLIB ${CMAKE_DL_LIBS})
if(STILLVOX_CUDA)
  target_compile_definitions(stillvox_model_kernels PRIVATE STILLVOX_WITH_CUDA)
  target_compile_definitions(stillvox_models PRIVATE STILLVOX_WITH_CUDA)
  target_link_libraries(stillvox_models PRIVATE stillvox_cuda_queue)
endif()

# Adds a folder's files to those three libraries.
function(stillvox_model_sources)
  cmake_parse_arguments(arg "" "" "PARSERS;KERNELS;CUDA_KERNELS;TORCH" ${ARGN})
  target_sources(stillvox_model_files PRIVATE ${arg_PARSERS})
  target_sources(stillvox_model_kernels PRIVATE ${arg_KERNELS})
  if(STILLVOX_CUDA)
    target_sources(stillvox_model_kernels PRIVATE ${arg_CUDA_KERNELS})
  endif()
  target_sources(stillvox_models PRIVATE ${arg_TORCH})
endfunction()

# What the kinds of model share.
add_subdirectory(files)
add_subdirectory(layers)
add_subdirectory(runtime)
add_subdirectory(series)
add_subdirectory(tiles)
add_subdirectory(unet)

# The kinds.
add_subdirectory(adaptive_unet)
add_subdirectory(imported)
add_subdirectory(residual_unet)

# The server looks for the shipped models beside its own folder, here as in an installation.
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/share/stillvox/models")
foreach(model default default-v1)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/models/${model}"
    "${PROJECT_BINARY_DIR}/share/stillvox/models/${model}" SYMBOLIC)
endforeach()
