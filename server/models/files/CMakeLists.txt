stillvox_model_sources(PARSERS safetensors.cc)
