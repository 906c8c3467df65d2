# The client library sees gRPC only: no torch and no CUDA. include/ holds its public headers.
stillvox_library(stillvox_client
  SOURCES buffer_pool.cc chunk_codec.cc client.cc endpoint.cc job.cc protocol.cc retry.cc validate.cc
  PUBLIC absl::status absl::status_builder absl::statusor absl::strings absl::time Threads::Threads
  PRIVATE stillvox_checksum stillvox_proto)
target_include_directories(stillvox_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)

# For the file that parses a program's flags. CLI11 compiles twice as fast without the optimiser.
function(stillvox_flags_source file)
  set_source_files_properties(${file} PROPERTIES
    COMPILE_OPTIONS -O0 COMPILE_DEFINITIONS STILLVOX_VERSION="${PROJECT_VERSION}")
endfunction()

add_subdirectory(formats)
add_subdirectory(cli)
add_subdirectory(load)
add_subdirectory(mrd)
