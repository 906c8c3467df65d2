stillvox_library(stillvox_formats
  SOURCES bart_header.cc input_file.cc integer_fit.cc mif_header.cc names.cc nifti_header.cc
          output_file.cc phase_check.cc phase_pair.cc phase_range.cc provenance.cc read_image.cc
          reorientation.cc samples.cc signature.cc strides.cc write_image.cc
  PUBLIC stillvox_client
  PRIVATE absl::str_format nlohmann_json::nlohmann_json stillvox_checksum stillvox_version ${ISAL_LIBRARY})
target_include_directories(stillvox_formats SYSTEM PRIVATE ${ISAL_INCLUDE_DIR})
