stillvox_library(stillvox_load
  SOURCES json.cc rate_search.cc runner.cc summary.cc svg.cc table.cc workload.cc
  PUBLIC stillvox_client
  PRIVATE absl::str_format nlohmann_json::nlohmann_json stillvox_checksum)
stillvox_program(stillvox-load SOURCES main.cc LIBRARIES stillvox_load CLI11::CLI11)
stillvox_flags_source(main.cc)
