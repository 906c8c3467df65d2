# For the file that parses a program's flags. CLI11 compiles twice as fast without the optimiser.
function(stillvox_flags_source file)
  set_source_files_properties(${file} PROPERTIES COMPILE_OPTIONS -O0)
endfunction()

add_subdirectory(library)
add_subdirectory(formats)
add_subdirectory(dicom)

# The programs. common/ holds the headers that they share.
add_subdirectory(cli)
add_subdirectory(load)
add_subdirectory(mrd)
add_subdirectory(node)
