stillvox_model_sources(TORCH tile_group.cc)
