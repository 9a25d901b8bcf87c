# tilefuse uses only ONNX's messages and its parser of text. They are built from the sources in its Python package.
set(ONNX_SOURCE_DIR ${TILEFUSE_ARM_LIBRARIES}/src)
set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

set(sources common/status.cc defs/parser.cc onnx-data.proto onnx-ml.proto)
list(TRANSFORM sources PREPEND ${ONNX_SOURCE_DIR}/onnx/)
add_library(onnx STATIC ${sources})
add_library(ONNX::onnx ALIAS onnx)
protobuf_generate(TARGET onnx IMPORT_DIRS ${ONNX_SOURCE_DIR} PROTOC_OUT_DIR ${generated})
target_include_directories(onnx SYSTEM PUBLIC ${ONNX_SOURCE_DIR} ${generated})
target_compile_definitions(onnx PUBLIC ONNX_ML=1 ONNX_NAMESPACE=onnx)
target_compile_options(onnx PRIVATE -w -O0)
target_link_libraries(onnx PUBLIC protobuf::libprotobuf)
