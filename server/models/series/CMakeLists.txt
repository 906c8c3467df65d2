# The other headers are parts of this one file, since each file that sees torch is slow to compile.
stillvox_model_sources(TORCH series.cc)
