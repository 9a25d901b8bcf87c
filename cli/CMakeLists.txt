add_executable(tilefuse
  bench.cc
  check.cc
  compare.cc
  compile.cc
  difference.cc
  display.cc
  generate.cc
  inputs.cc
  inspect.cc
  main.cc
  npy.cc
  open_plan.cc
  outputs.cc
  pass_log.cc
  profile.cc
  python_package.cc
  quantization.cc
  ranks.cc
  run.cc
  trace.cc
)
target_link_libraries(tilefuse PRIVATE tilefuse::compiler tilefuse_support CLI11::CLI11 nlohmann_json::nlohmann_json ${ZIP_LIBRARY})
precompile_headers(tilefuse ir)
# These are mostly CLI11 and JSON, which take long to optimize and are never hot.
set_source_files_properties(bench.cc generate.cc inspect.cc main.cc profile.cc trace.cc PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)
install(TARGETS tilefuse)
