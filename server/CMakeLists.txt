# One target a folder, each linking only those before it.

# Has GCC vectorise loops of unknown length, with branches too, without changing any result.
function(stillvox_vectorize target)
  target_compile_options(${target} PRIVATE -fno-trapping-math -ffp-contract=off -ftree-vectorize)
endfunction()

add_subdirectory(volume)
add_subdirectory(schedule)
add_subdirectory(engine)
add_subdirectory(models)
add_subdirectory(rpc)
add_subdirectory(metrics)
add_subdirectory(app)
