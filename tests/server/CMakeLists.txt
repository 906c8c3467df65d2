# Links no gRPC, so that it can run under TSan.
stillvox_test(server_core_test
  SOURCES batching_test.cc call_test.cc core_test.cc packing_test.cc schedule_test.cc
          series_test.cc staged_tile_test.cc transfer_test.cc volume_test.cc
  LIBRARIES stillvox_fake_runtime)

stillvox_test(device_choice_test SOURCES device_choice_test.cc
  LIBRARIES stillvox_fake_runtime stillvox_model_files)

stillvox_test(unet_test SOURCES unet_test.cc
  LIBRARIES stillvox_models stillvox_model_files stillvox_kernels torch::torch)
