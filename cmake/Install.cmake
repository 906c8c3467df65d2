# `cmake --install` and `cpack`. The result can be moved, and needs only glibc and, for the server,
# torch: the environment's shared libraries come along in lib/stillvox. docs/install.md has the layout.
include(CMakePackageConfigHelpers)

# Applications get shared libraries, so that they need neither gRPC nor a CUDA toolkit to link.
foreach(name client kernels)
  set(source "${PROJECT_BINARY_DIR}/${name}_shared.cc")
  file(CONFIGURE OUTPUT "${source}" CONTENT "")
  add_library(stillvox_${name}_shared SHARED "${source}")
  target_link_libraries(stillvox_${name}_shared PRIVATE
    "$<LINK_LIBRARY:WHOLE_ARCHIVE,stillvox_${name}>")
  set_target_properties(stillvox_${name}_shared PROPERTIES
    OUTPUT_NAME stillvox_${name} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  install(FILES $<TARGET_LINKER_FILE:stillvox_${name}_shared> DESTINATION lib)
endforeach()

set(installed stillvox stillvox-dicom stillvox-load stillvox-mrd stillvox-server
  stillvox_client_shared stillvox_kernels_shared stillvox_torch)
add_custom_target(installable)
add_dependencies(installable ${installed})
install(DIRECTORY models/default models/default-v1 DESTINATION share/stillvox/models)
install(FILES "${PROJECT_BINARY_DIR}/share/stillvox/dicom.dic" DESTINATION share/stillvox)

find_program(PATCHELF patchelf REQUIRED)
cmake_path(GET XXHASH_LIBRARY PARENT_PATH environment_libraries)
install(SCRIPT cmake/BundleLibraries.cmake)
foreach(target IN LISTS installed)
  set(folder "$<IF:$<STREQUAL:$<TARGET_PROPERTY:${target},TYPE>,EXECUTABLE>,bin,lib>")
  # install(TARGETS) would pad the built file's search path with an entry for the working folder.
  install(PROGRAMS $<TARGET_FILE:${target}> DESTINATION ${folder})
  set(search_path "$ORIGIN/../lib:$ORIGIN/../lib/stillvox")
  if(target MATCHES "server|torch")
    string(APPEND search_path ":$ORIGIN/../lib/python/torch/lib:${STILLVOX_TORCH_DIR}/lib")
  endif()
  install(CODE "stillvox_make_relocatable([[${PATCHELF}]] [[${folder}/$<TARGET_FILE_NAME:${target}>]]
    [[${search_path}]] [[${environment_libraries}]])")
endforeach()

install(DIRECTORY client/library/include/stillvox DESTINATION include)
get_target_property(absl_headers absl::status INTERFACE_INCLUDE_DIRECTORIES)
install(DIRECTORY "${absl_headers}/absl" DESTINATION lib/stillvox/include)
install(FILES kernels/common/types.h DESTINATION include/stillvox/kernels/common)
file(GLOB operators CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/kernels" kernels/*)
foreach(operator IN LISTS operators)
  if(EXISTS "${PROJECT_SOURCE_DIR}/kernels/${operator}/${operator}.h")
    install(FILES kernels/${operator}/${operator}.h DESTINATION include/stillvox/kernels/${operator})
  endif()
endforeach()

install(DIRECTORY cmake/licenses DESTINATION share/stillvox)
file(GLOB wheel_licenses "${STILLVOX_TORCH_DIR}/../torch-*.dist-info/licenses"
  "${STILLVOX_TORCH_DIR}/../nvidia_*.dist-info/licenses")
foreach(folder IN LISTS wheel_licenses)
  string(REGEX REPLACE ".*/([^/-]+)-[^/]*/licenses$" "\\1" wheel "${folder}")
  install(DIRECTORY "${folder}/" DESTINATION share/stillvox/licenses/${wheel})
endforeach()

# A project that asks for an earlier release builds against this one.
write_basic_package_version_file(stillvoxConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/stillvoxConfig.cmake "${PROJECT_BINARY_DIR}/stillvoxConfigVersion.cmake"
  DESTINATION lib/cmake/stillvox)

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME "stillvox-${PROJECT_VERSION}-linux-x86_64")
set(CPACK_SOURCE_GENERATOR "")
include(CPack)
