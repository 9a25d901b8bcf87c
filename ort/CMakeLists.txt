# It needs only ONNX Runtime's headers: the host hands it a table of functions.
find_path(ORT_INCLUDE_DIR onnxruntime_ep_c_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)

add_library(tilefuse_ort MODULE
  agreement.cc factory.cc fallback.cc fused_node.cc options.cc partitions.cc plan_cache.cc profit.cc
  provider.cc submodel.cc)
target_include_directories(tilefuse_ort SYSTEM PRIVATE ${ORT_INCLUDE_DIR})
target_compile_definitions(tilefuse_ort PRIVATE ORT_API_MANUAL_INIT)
target_compile_options(tilefuse_ort PRIVATE ${TILEFUSE_PROTOBUF_OPTIONS})
target_link_libraries(tilefuse_ort PRIVATE tilefuse::compiler tilefuse_support ONNX::onnx protobuf::libprotobuf
  ${XXHASH_LIBRARY} ${CMAKE_DL_LIBS})
# Sessions may outlive the library's registration.
target_link_options(tilefuse_ort PRIVATE LINKER:-z,nodelete)
set_target_properties(tilefuse_ort PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS tilefuse_ort DESTINATION lib)
