stillvox_model_sources(TORCH bricks.cc layers.cc)
