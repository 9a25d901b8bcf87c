# Enough to load and run plans, with no ONNX.
add_library(tilefuse_api_runtime STATIC bridge.cc communicator.cc generator.cc plan.cc queue.cc report.cc session.cc tensor.cc version.cc)
target_include_directories(tilefuse_api_runtime PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tilefuse_api_runtime PRIVATE tilefuse_cpu tilefuse_generation)
target_compile_features(tilefuse_api_runtime PUBLIC cxx_std_20)
set_source_files_properties(version.cc PROPERTIES COMPILE_DEFINITIONS TILEFUSE_VERSION="${PROJECT_VERSION}")
add_library(tilefuse::runtime ALIAS tilefuse_api_runtime)

add_library(tilefuse_api_compiler STATIC compile.cc reference.cc)
target_link_libraries(tilefuse_api_compiler PUBLIC tilefuse::runtime PRIVATE tilefuse_frontend tilefuse_passes tilefuse_schedule)
add_library(tilefuse::compiler ALIAS tilefuse_api_compiler)
