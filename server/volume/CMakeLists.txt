stillvox_library(stillvox_volume
  SOURCES bricks.cc foreground.cc intensity_scale.cc tile_plan.cc voxels.cc
  PUBLIC absl::status PRIVATE absl::strings)
stillvox_vectorize(stillvox_volume)
