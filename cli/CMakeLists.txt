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
  ranks.cc
  run.cc
  trace.cc
)
target_link_libraries(tilefuse PRIVATE tilefuse::compiler tilefuse_support CLI11::CLI11 nlohmann_json::nlohmann_json ${ZIP_LIBRARY})
# CLI11 and JSON take long to optimize, and only the files that go through a tensor's elements are ever hot.
add_header_set(cli HEADERS <nlohmann/json.hpp> LIBRARIES nlohmann_json::nlohmann_json OPTIONS -O0)
precompile_headers(tilefuse cli)
set_source_files_properties(difference.cc display.cc inputs.cc npy.cc PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
install(TARGETS tilefuse)
