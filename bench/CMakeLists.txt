find_library(ORT_LIBRARY onnxruntime REQUIRED)

add_executable(call_probe EXCLUDE_FROM_ALL call_probe.cc)
target_include_directories(call_probe SYSTEM PRIVATE ${ORT_INCLUDE_DIR})
target_link_libraries(call_probe PRIVATE tilefuse::compiler ${ORT_LIBRARY})
