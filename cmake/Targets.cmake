# The three kinds of target. Headers are included by their path from the repository root.

function(stillvox_configure_target target)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror;-Wno-missing-field-initializers>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;--expt-relaxed-constexpr>")
endfunction()

# stillvox_library(NAME SOURCES file... [CUDA_SOURCES file...] [PUBLIC lib...] [PRIVATE lib...])
function(stillvox_library name)
  cmake_parse_arguments(arg "" "" "SOURCES;CUDA_SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(${name} STATIC ${arg_SOURCES})
  if(STILLVOX_CUDA AND arg_CUDA_SOURCES)
    target_sources(${name} PRIVATE ${arg_CUDA_SOURCES})
  endif()
  target_link_libraries(${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  stillvox_configure_target(${name})
endfunction()

# stillvox_program(NAME SOURCES file... [LIBRARIES lib...]) makes bin/NAME.
function(stillvox_program name)
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  stillvox_configure_target(${name})
endfunction()

# stillvox_test(NAME SOURCES file... [LIBRARIES lib...]) makes bin/NAME and registers it with CTest.
function(stillvox_test name)
  stillvox_program(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE GTest::gmock GTest::gtest_main stillvox_require_cuda)
  # Test code spends longer in the optimiser than it does running.
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()
