stillvox_library(stillvox_app SOURCES flags.cc log.cc process.cc server.cc settings.cc
  PUBLIC stillvox_metrics stillvox_rpc
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json absl::log absl::log_initialize absl::time)
target_link_libraries(stillvox_app PRIVATE stillvox_version)
# This runs once, and CLI11 takes twice as long to compile with the optimiser.
set_source_files_properties(flags.cc PROPERTIES COMPILE_OPTIONS -O0)

stillvox_program(stillvox-server SOURCES main.cc LIBRARIES stillvox_app stillvox_models)
