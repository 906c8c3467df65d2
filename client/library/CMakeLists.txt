# The client library sees gRPC only: no torch and no CUDA. include/ holds its public headers.
find_package(OpenSSL 3 REQUIRED)
stillvox_library(stillvox_client
  SOURCES buffer_pool.cc chunk_codec.cc client.cc credentials.cc endpoint.cc job.cc packed_job.cc
          protocol.cc retry.cc shared_pages.cc shared_transfer.cc socket_call.cc stream_transfer.cc
          striped_transfer.cc validate.cc warnings.cc
  PUBLIC absl::status absl::status_builder absl::statusor absl::strings absl::time Threads::Threads
  PRIVATE stillvox_checksum stillvox_framing stillvox_proto OpenSSL::SSL)
target_include_directories(stillvox_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
# At -O2 its loops over voxels are not vectorised.
set_source_files_properties(packed_job.cc PROPERTIES COMPILE_OPTIONS -O3)
