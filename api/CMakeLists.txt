set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
configure_file(exports.map.in ${exports} @ONLY)

# Shared, so that a program, its plugins and the Python package all see one set of custom operators.
function(add_public_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;OBJECTS")
  set(target tilefuse_api_${name})
  add_library(${target} SHARED ${arg_SOURCES} static_guards.cc)
  add_library(tilefuse::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME tilefuse_${name} EXPORT_NAME ${name} LINK_DEPENDS ${exports})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_compile_features(${target} INTERFACE cxx_std_20)
  target_link_libraries(${target} PRIVATE ${arg_OBJECTS})
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports} LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
  foreach(function guard_acquire guard_release guard_abort atexit)  # See static_guards.cc.
    target_link_options(${target} PRIVATE LINKER:--wrap=__cxa_${function})
  endforeach()
  precompile_headers(${target} ir)
  install(TARGETS ${target} EXPORT tilefuse INCLUDES DESTINATION include)
endfunction()

# Enough to load and run plans, with no ONNX.
add_public_library(runtime
  SOURCES bridge.cc communicator.cc generator.cc gpu_memory.cc host_copies.cc limits.cc operator.cc plan.cc queue.cc report.cc runner.cc
          sequence.cc session.cc tensor.cc version.cc c/calls.cc c/generator.cc c/plan.cc c/session.cc
  OBJECTS tilefuse_cpu tilefuse_generation tilefuse_ir tilefuse_plan_schema tilefuse_runtime tilefuse_simd tilefuse_support
)

add_public_library(compiler
  SOURCES compare.cc compile.cc compile_options.cc decoder_files.cc decoder_graphs.cc pipeline.cc input_shapes.cc jit.cc kept_model.cc quantizing.cc reference.cc c/compile.cc
  OBJECTS tilefuse_calibration tilefuse_frontend tilefuse_passes tilefuse_schedule
)
target_link_libraries(tilefuse_api_compiler PUBLIC tilefuse::runtime PRIVATE ${XXHASH_LIBRARY} nlohmann_json::nlohmann_json)
