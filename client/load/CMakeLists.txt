stillvox_library(stillvox_load
  SOURCES json.cc rate_search.cc runner.cc summary.cc svg.cc table.cc workload.cc
  PUBLIC stillvox_client
  PRIVATE absl::str_format nlohmann_json::nlohmann_json stillvox_checksum)
stillvox_program(stillvox-load SOURCES main.cc LIBRARIES stillvox_load CLI11::CLI11)
# This runs once, and CLI11 takes twice as long to compile with the optimiser.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)
