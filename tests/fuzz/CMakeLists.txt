stillvox_library(stillvox_seeded_fuzz_main SOURCES seeded_main.cc)

stillvox_fuzzer(call_fuzzer SOURCES call_fuzzer.cc LIBRARIES stillvox_rpc stillvox_fake_runtime absl::log_globals)
stillvox_fuzzer(nifti_fuzzer SOURCES nifti_fuzzer.cc LIBRARIES stillvox_formats RUNS 2000)
stillvox_fuzzer(bart_fuzzer SOURCES bart_fuzzer.cc LIBRARIES stillvox_formats RUNS 2000)
stillvox_fuzzer(mif_fuzzer SOURCES mif_fuzzer.cc LIBRARIES stillvox_formats RUNS 2000)
stillvox_fuzzer(mrd_fuzzer SOURCES mrd_fuzzer.cc LIBRARIES stillvox_mrd)
stillvox_fuzzer(model_fuzzer SOURCES model_fuzzer.cc LIBRARIES stillvox_model_files stillvox_schedule)
