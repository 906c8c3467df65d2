stillvox_operator(SOURCES winograd.cc)
