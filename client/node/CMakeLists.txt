find_package(OpenSSL 3 REQUIRED)

# The node's own process is node.cc and its three stages; children.h has the others.
stillvox_library(stillvox_node
  SOURCES callers.cc child.cc delivery.cc denoiser.cc denoising.cc history.cc inbox.cc key.cc
          metrics.cc node.cc outbox.cc receiver.cc reception.cc sender.cc series_rule.cc settings.cc
          spool.cc store.cc tls.cc
  PUBLIC stillvox_client stillvox_dicom absl::log DCMTK::dcmnet DCMTK::dcmtls
  PRIVATE stillvox_mrd OpenSSL::SSL prometheus-cpp::pull)

stillvox_program(stillvox-dicom
  SOURCES main.cc
  LIBRARIES stillvox_node stillvox_version absl::log_globals absl::log_initialize CLI11::CLI11)
stillvox_flags_source(main.cc)
