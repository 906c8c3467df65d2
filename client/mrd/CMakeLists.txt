stillvox_library(stillvox_mrd
  SOURCES attributes.cc connection.cc exam.cc g_factors.cc gateway.cc message.cc outbox.cc
          parameters.cc parcel.cc socket.cc volume.cc
  PUBLIC stillvox_formats pugixml::pugixml
  PRIVATE absl::log nlohmann_json::nlohmann_json)

stillvox_program(stillvox-mrd
  SOURCES main.cc
  LIBRARIES stillvox_mrd stillvox_version absl::log_globals absl::log_initialize CLI11::CLI11)
stillvox_flags_source(main.cc)
