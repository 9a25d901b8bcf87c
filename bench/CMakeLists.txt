add_executable(call_probe EXCLUDE_FROM_ALL probes/call_probe.cc)
target_link_libraries(call_probe PRIVATE tilefuse::compiler onnxruntime_library)
