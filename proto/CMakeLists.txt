set(generated "${CMAKE_CURRENT_BINARY_DIR}/stillvox/v1/denoise")
add_custom_command(
  OUTPUT ${generated}.pb.cc ${generated}.pb.h ${generated}.grpc.pb.cc ${generated}.grpc.pb.h
  COMMAND protobuf::protoc --proto_path=${CMAKE_CURRENT_SOURCE_DIR}
          --cpp_out=${CMAKE_CURRENT_BINARY_DIR} --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> stillvox/v1/denoise.proto
  DEPENDS stillvox/v1/denoise.proto)

add_library(stillvox_proto STATIC ${generated}.pb.cc ${generated}.grpc.pb.cc)
target_include_directories(stillvox_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(stillvox_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)

stillvox_library(stillvox_checksum SOURCES checksum.cc checksum_avx2.cc PRIVATE xxhash::xxhash)
set_source_files_properties(checksum_avx2.cc PROPERTIES COMPILE_OPTIONS -mavx2)

stillvox_library(stillvox_framing SOURCES frame_socket.cc packing.cc stripe_chunk.cc
  PUBLIC absl::status_builder absl::statusor PRIVATE stillvox_checksum protobuf::libprotobuf)

stillvox_library(stillvox_version SOURCES version.cc)
target_compile_definitions(stillvox_version PRIVATE STILLVOX_VERSION="${PROJECT_VERSION}")
