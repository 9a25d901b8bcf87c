# The only code that is compiled once for each instruction set. It needs nothing but Highway.
file(GLOB_RECURSE inner_loops CONFIGURE_DEPENDS simd/*.cc)
add_library(tilefuse_simd OBJECT ${inner_loops})
target_include_directories(tilefuse_simd PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tilefuse_simd PRIVATE hwy::hwy)
# At -O2, GCC keeps the accumulators in memory.
set(TILEFUSE_SIMD_OPTIONS -O3 CACHE STRING "Compiler options for the inner loops, but in a debug build")
target_compile_options(tilefuse_simd PRIVATE "$<$<NOT:$<CONFIG:Debug>>:${TILEFUSE_SIMD_OPTIONS}>")
# GCC would compute pairs of addresses in vectors, which is several times slower.
target_compile_options(tilefuse_simd PRIVATE -fno-tree-slp-vectorize)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM sources ${inner_loops})
add_library(tilefuse_cpu OBJECT ${sources})
target_link_libraries(tilefuse_cpu PUBLIC tilefuse_runtime tilefuse_simd PRIVATE hwy::hwy TBB::tbb)
precompile_headers(tilefuse_cpu ir)
