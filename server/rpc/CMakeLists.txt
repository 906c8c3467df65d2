set(generated "${CMAKE_CURRENT_BINARY_DIR}/health.pb")
add_custom_command(
  OUTPUT ${generated}.cc ${generated}.h
  COMMAND protobuf::protoc --proto_path=${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${CMAKE_CURRENT_BINARY_DIR} health.proto
  DEPENDS health.proto)
add_library(stillvox_health_proto STATIC ${generated}.cc)
target_include_directories(stillvox_health_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(stillvox_health_proto PUBLIC protobuf::libprotobuf)

find_package(OpenSSL 3 REQUIRED)
stillvox_library(stillvox_rpc
  SOURCES certificates.cc peer_socket.cc rpc_server.cc shared_files.cc socket_server.cc tokens.cc wire.cc
  PUBLIC stillvox_engine
  PRIVATE stillvox_proto stillvox_health_proto gRPC::grpc++_reflection OpenSSL::SSL)
