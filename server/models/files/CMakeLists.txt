stillvox_model_sources(PARSERS field.cc safetensors.cc)
