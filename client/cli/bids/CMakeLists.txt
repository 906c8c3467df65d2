target_sources(stillvox PRIVATE command.cc dataset.cc derivative.cc files.cc name.cc page.cc
  pictures.cc record.cc run.cc stack.cc study.cc)
target_link_libraries(stillvox PRIVATE nlohmann_json::nlohmann_json stillvox_checksum)
