find_package(GTest CONFIG REQUIRED)

add_executable(tilefuse_tests
  testing.cc
  backend/attention_test.cc
  backend/kernels_test.cc
  backend/matmul_test.cc
  backend/packed_simd_test.cc
  backend/quantized_matmul_test.cc
  backend/schedule_test.cc
  backend/simd_test.cc
  frontend/files_test.cc
  frontend/operators_test.cc
  ir/graph_test.cc
  ir/minifloat_test.cc
  ir/size_test.cc
  passes/clean_up_test.cc
  passes/fusion_test.cc
  runtime/plan_file_test.cc
  runtime/session_test.cc
)
target_link_libraries(tilefuse_tests PRIVATE
  tilefuse::compiler tilefuse_cpu tilefuse_frontend tilefuse_passes tilefuse_schedule GTest::gtest_main ${XXHASH_LIBRARY})
target_compile_definitions(tilefuse_tests PRIVATE TILEFUSE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# The code under test is optimized; optimizing the tests too would only slow the build.
target_compile_options(tilefuse_tests PRIVATE -Og)
add_test(NAME tilefuse_tests COMMAND tilefuse_tests)
