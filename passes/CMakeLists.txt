file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(tilefuse_passes OBJECT ${sources})
target_link_libraries(tilefuse_passes PUBLIC tilefuse_ir PRIVATE TBB::tbb)
precompile_headers(tilefuse_passes ir)
