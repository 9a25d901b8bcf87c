# Only one of Highway's targets is compiled for Arm, so nothing of its library is needed.
add_library(hwy::hwy INTERFACE IMPORTED)
target_compile_definitions(hwy::hwy INTERFACE HWY_HEADER_ONLY)
