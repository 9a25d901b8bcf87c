# Each of these runs once for a node, and spends that time in the IR. At -O2 they take half as long again to build.
file(GLOB_RECURSE operators CONFIGURE_DEPENDS operators/*.cc)
add_library(tilefuse_operators OBJECT ${operators})
target_link_libraries(tilefuse_operators PUBLIC tilefuse_ir)
add_header_set(operator HEADERS <ir/graph/graph.h> <support/error.h> OPTIONS $<$<CONFIG:Release>:-Os>)
precompile_headers(tilefuse_operators operator)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM sources ${operators})
add_library(tilefuse_frontend OBJECT ${sources})
# ONNX::onnx already holds the messages; linking ONNX::onnx_proto too would register them twice.
target_link_libraries(tilefuse_frontend PUBLIC tilefuse_ir PRIVATE ONNX::onnx protobuf::libprotobuf)
target_compile_options(tilefuse_frontend PRIVATE ${TILEFUSE_PROTOBUF_OPTIONS})
precompile_headers(tilefuse_frontend ir)
