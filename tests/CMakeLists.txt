find_package(GTest CONFIG REQUIRED)

add_library(tilefuse_testing OBJECT allocations.cc testing.cc)
# The libraries also export the inner names that are tested here.
target_link_libraries(tilefuse_testing PUBLIC tilefuse::compiler tilefuse_support GTest::gtest_main ${XXHASH_LIBRARY})
target_compile_definitions(tilefuse_testing PUBLIC TILEFUSE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# The code under test is optimized; optimizing the tests too would only slow the build.
add_header_set(test HEADERS <ir/graph/graph.h> <support/error.h> <gtest/gtest.h> <random> LIBRARIES GTest::gtest OPTIONS -Og)
precompile_headers(tilefuse_testing test)

add_executable(tilefuse_tests
  api/c_test.cc
  api/changing_files_test.cc
  api/embedding_test.cc
  api/fork_test.cc
  api/operator_test.cc
  backend/attention_test.cc
  backend/bfloat16_test.cc
  backend/caches_test.cc
  backend/chunks_test.cc
  backend/convolution_test.cc
  backend/experts_test.cc
  backend/kernels_test.cc
  backend/layouts_test.cc
  backend/many_threads_test.cc
  backend/matmul_test.cc
  backend/packed_simd_test.cc
  backend/paged_attention_test.cc
  backend/quantized_matmul_test.cc
  backend/row_prologue_test.cc
  backend/schedule_test.cc
  backend/simd_test.cc
  frontend/files_test.cc
  frontend/operators_test.cc
  generation/engine_test.cc
  generation/scheduler_test.cc
  ir/graph_test.cc
  ir/minifloat_test.cc
  ir/size_test.cc
  passes/clean_up_test.cc
  passes/fusion_test.cc
  passes/sharding_test.cc
  passes/stages_test.cc
  runtime/plan_file_test.cc
  runtime/session_test.cc
)
target_link_libraries(tilefuse_tests PRIVATE TBB::tbb)

# Apart, so that they can also run under mpirun and under ThreadSanitizer.
add_executable(tilefuse_rank_tests
  ranks/failure_test.cc
  ranks/generator_test.cc
  ranks/queue_test.cc
  ranks/random_test.cc
  ranks/ranks.cc
  ranks/replay_test.cc
  ranks/sharded_session_test.cc
)

foreach(tests tilefuse_tests tilefuse_rank_tests)
  target_link_libraries(${tests} PRIVATE tilefuse_testing)
  precompile_headers(${tests} test)
  add_test(NAME ${tests} COMMAND ${tests})
endforeach()

add_subdirectory(cuda)
add_subdirectory(fuzz)
