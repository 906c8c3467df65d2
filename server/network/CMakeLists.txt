# The parsers see no torch, so that they can be fuzzed on their own.
stillvox_library(stillvox_model_files
  SOURCES manifest.cc safetensors.cc
  PUBLIC absl::statusor
  PRIVATE absl::strings nlohmann_json::nlohmann_json)

stillvox_library(stillvox_network
  SOURCES bricks.cc denoiser.cc devices.cc diffusion_unet.cc fused_unet.cc imported_model.cc
          layered_unet.cc layers.cc program.cc sigma_estimator.cc torch_runtime.cc unet.cc
          unpacked_package.cc working_memory.cc
  PUBLIC absl::statusor
  PRIVATE absl::strings stillvox_cpu_queue stillvox_kernels stillvox_model_files stillvox_torch
          ZLIB::ZLIB)
if(STILLVOX_CUDA)
  set_property(SOURCE denoiser.cc devices.cc fused_unet.cc
    PROPERTY COMPILE_DEFINITIONS STILLVOX_WITH_CUDA)
  target_link_libraries(stillvox_network PRIVATE stillvox_cuda_queue)
endif()

# The server looks for its default model beside its own folder, here as in an installation.
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/share/stillvox/models")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/models/default"
  "${PROJECT_BINARY_DIR}/share/stillvox/models/default" SYMBOLIC)
