stillvox_program(client_bench SOURCES client_bench.cc LIBRARIES stillvox_client stillvox_scripted_server)
stillvox_program(nifti_bench SOURCES nifti_bench.cc LIBRARIES stillvox_formats)

# The parts of the speed benchmark that are not Python.
stillvox_program(echo_server SOURCES speed/echo_server.cc LIBRARIES stillvox_client stillvox_proto)
add_library(stillvox_bench MODULE speed/library.cc)
stillvox_configure_target(stillvox_bench)
target_link_libraries(stillvox_bench PRIVATE
  stillvox_model_files stillvox_models stillvox_torch stillvox_volume)
