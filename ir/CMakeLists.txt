file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(tilefuse_ir OBJECT ${sources})
target_link_libraries(tilefuse_ir PUBLIC tilefuse_support)
precompile_headers(tilefuse_ir ir)
# Precompiled headers count as the system's, so this file is where those of the IR get their warnings.
set_source_files_properties(graph/graph.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
