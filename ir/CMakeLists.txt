file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(tilefuse_ir OBJECT ${sources})
target_link_libraries(tilefuse_ir PUBLIC tilefuse_support)
