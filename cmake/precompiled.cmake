# Most of a file's compile time would go into the same headers, so they are parsed once for many targets.
# add_header_set makes a set, and precompile_headers has a target use it, with the options that it was made with.
set(standard_headers
  <algorithm> <array> <atomic> <bit> <chrono> <cmath> <cstring> <filesystem> <functional> <map> <memory> <mutex> <numeric>
  <optional> <ranges> <set> <span> <string> <thread> <unordered_map> <unordered_set> <variant> <vector> <fmt/ranges.h>)

function(add_header_set name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;LIBRARIES;OPTIONS")
  set(set tilefuse_${name}_headers)
  set(source ${PROJECT_BINARY_DIR}/generated/empty.cc)
  file(CONFIGURE OUTPUT ${source} CONTENT "")
  add_library(${set} OBJECT EXCLUDE_FROM_ALL ${source})
  target_include_directories(${set} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${set} PRIVATE fmt::fmt ${arg_LIBRARIES})
  target_compile_options(${set} PUBLIC ${arg_OPTIONS})
  target_precompile_headers(${set} PRIVATE ${standard_headers} ${arg_HEADERS})
endfunction()

function(precompile_headers target name)
  set(set tilefuse_${name}_headers)
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} REUSE_FROM ${set})
  endif()
  # A program would get -fPIE, which does not match the set. ccache needs the last option.
  target_compile_options(${target} PRIVATE
    $<TARGET_PROPERTY:${set},INTERFACE_COMPILE_OPTIONS> -fPIC $<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>)
endfunction()

add_header_set(ir HEADERS <ir/graph/graph.h> <support/error.h>)
