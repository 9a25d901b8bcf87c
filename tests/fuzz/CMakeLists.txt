# Every build knows these files, so that they are linted. Only one with Clang can link the fuzzers.
add_library(tilefuse_fuzzing OBJECT EXCLUDE_FROM_ALL harness.cc)
target_link_libraries(tilefuse_fuzzing PUBLIC tilefuse::compiler tilefuse_support protobuf::libprotobuf)
target_compile_options(tilefuse_fuzzing PUBLIC -Og)

function(add_fuzzer name)
  if(TILEFUSE_WITH_FUZZERS)
    add_executable(${name} ${name}.cc ${ARGN})
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name} OBJECT EXCLUDE_FROM_ALL ${name}.cc ${ARGN})
  endif()
  target_link_libraries(${name} PRIVATE tilefuse_fuzzing tilefuse_support)
endfunction()

add_fuzzer(model_fuzzer mutator.cc)
add_fuzzer(plan_fuzzer mutator.cc)
add_fuzzer(npy_fuzzer ${PROJECT_SOURCE_DIR}/cli/npy.cc)
target_link_libraries(npy_fuzzer PRIVATE ${ZIP_LIBRARY})
