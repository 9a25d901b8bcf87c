file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(tilefuse_frontend OBJECT ${sources})
# ONNX::onnx already holds the messages; linking ONNX::onnx_proto too would register them twice.
target_link_libraries(tilefuse_frontend PUBLIC tilefuse_ir PRIVATE ONNX::onnx protobuf::libprotobuf)
target_compile_options(tilefuse_frontend PRIVATE ${TILEFUSE_PROTOBUF_OPTIONS})
precompile_headers(tilefuse_frontend ir)
