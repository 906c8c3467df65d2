stillvox_model_sources(TORCH fused_unet.cc layered_unet.cc unet.cc)
