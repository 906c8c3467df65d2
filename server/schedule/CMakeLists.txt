stillvox_library(stillvox_schedule SOURCES controls.cc job_plan.cc job_spec.cc memory_budget.cc
  series_plan.cc tile_queue.cc
  PUBLIC stillvox_volume absl::statusor absl::strings)
