# All but driver/ is ordinary C++, which the tests also link to an emulator.
add_library(tilefuse_cuda_steps OBJECT EXCLUDE_FROM_ALL
  accelerator.cc
  constants.cc
  device.cc
  encoder.cc
  faults.cc
  process_group.cc
  queue.cc
  segment.cc
  step.cc
  steps/attention.cc
  steps/collectives.cc
  steps/elementwise.cc
  steps/fp8.cc
  steps/gemm.cc
  steps/lowering.cc
  steps/matmul.cc
  steps/movement.cc
  steps/packing.cc
  steps/pools.cc
  steps/recurrent.cc
  steps/rows.cc
  steps/sdpa.cc
  steps/spatial.cc
  steps/steps.cc
  steps/tiling.cc
  steps/views.cc
  trials.cc
)
target_include_directories(tilefuse_cuda_steps PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(tilefuse_cuda_steps PUBLIC tilefuse::runtime fmt::fmt)
precompile_headers(tilefuse_cuda_steps ir)
# Its copy of CUDA's runtime must not stand in for that of the program that loads it.
target_link_options(tilefuse_cuda_steps INTERFACE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

set(kernels items.cu products/product_bfloat16.cu products/product_float16.cu rows.cu)
list(TRANSFORM kernels PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/kernels/ OUTPUT_VARIABLE TILEFUSE_CUDA_KERNELS)
set(TILEFUSE_CUDA_KERNELS ${TILEFUSE_CUDA_KERNELS} PARENT_SCOPE)

# The command does not depend on it, since the module is slow to build and few runs need it.
add_custom_target(tilefuse_devices)
if(NOT TILEFUSE_WITH_CUDA)
  return()
endif()

# Loaded on demand. It has CUDA's runtime inside it, and opens cuBLASLt, cuDNN and NCCL when a step needs them.
add_library(tilefuse_cuda MODULE driver/blas.cc driver/dnn.cc driver/gpu.cc driver/nccl.cc ${TILEFUSE_CUDA_KERNELS})
target_include_directories(tilefuse_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(tilefuse_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false;--compress-mode=size>")
target_link_libraries(tilefuse_cuda PRIVATE tilefuse_cuda_steps ${CMAKE_DL_LIBS})
target_link_options(tilefuse_cuda PRIVATE LINKER:--no-undefined)
set_target_properties(tilefuse_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static LINKER_LANGUAGE CXX)
install(TARGETS tilefuse_cuda DESTINATION lib)
add_dependencies(tilefuse_devices tilefuse_cuda)
