stillvox_model_sources(TORCH devices.cc nvrtc.cc torch_runtime.cc working_memory.cc)
