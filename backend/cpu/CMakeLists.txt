# The only code that is compiled once for each instruction set. It needs nothing but Highway.
add_library(tilefuse_simd OBJECT simd/cached.cc simd/decode.cc simd/encode.cc simd/gathered.cc simd/integer.cc
  simd/primitives.cc)
target_include_directories(tilefuse_simd PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tilefuse_simd PRIVATE hwy::hwy)
# At -O2, GCC keeps the accumulators in memory.
set(TILEFUSE_SIMD_OPTIONS -O3 CACHE STRING "Compiler options for the inner loops, but in a debug build")
target_compile_options(tilefuse_simd PRIVATE "$<$<NOT:$<CONFIG:Debug>>:${TILEFUSE_SIMD_OPTIONS}>")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/simd/[^/]*$")
add_library(tilefuse_cpu OBJECT ${sources})
target_link_libraries(tilefuse_cpu PUBLIC tilefuse_runtime tilefuse_simd PRIVATE hwy::hwy TBB::tbb)
# Only for the pragma that has a loop vectorized: no OpenMP runtime is used.
set_source_files_properties(collectives/combine.cc kernels/rotary.cc kernels/spatial.cc PROPERTIES COMPILE_OPTIONS -fopenmp-simd)
# Prefetching for a write. x86-64 processors that lack the instruction treat it as a no-op.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_compile_options(tilefuse_cpu PRIVATE -mprfchw)
endif()
