stillvox_model_sources(PARSERS spec.cc TORCH fused_unet.cc layered_unet.cc unet.cc)
