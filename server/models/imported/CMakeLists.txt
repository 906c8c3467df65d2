stillvox_model_sources(
  PARSERS kinds.cc
  TORCH diffusion_unet.cc imported_model.cc program.cc unpacked_package.cc)
