stillvox_library(stillvox_fake_runtime SOURCES call_harness.cc fake_runtime.cc
  PUBLIC stillvox_engine PRIVATE nlohmann_json::nlohmann_json)
stillvox_library(stillvox_test_server SOURCES test_server.cc PUBLIC stillvox_app stillvox_fake_runtime)
stillvox_program(stillvox-fake-server SOURCES fake_server_main.cc
  LIBRARIES stillvox_app stillvox_fake_runtime)

# An object library, because nothing refers to its listener and an archive's would be left out.
add_library(stillvox_require_cuda OBJECT require_cuda.cc)
stillvox_configure_target(stillvox_require_cuda)
target_link_libraries(stillvox_require_cuda PRIVATE GTest::gtest)
