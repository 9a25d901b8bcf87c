file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(tilefuse_generation OBJECT ${sources})
target_link_libraries(tilefuse_generation PUBLIC tilefuse_runtime)
precompile_headers(tilefuse_generation ir)
