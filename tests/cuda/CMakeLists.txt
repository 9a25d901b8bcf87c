# The CUDA module with its kernels compiled for the host, and an emulator for its driver. Modules are looked for
# beside the runtime library, so a program gets this one by preloading that library through the link here.
set(folder ${PROJECT_BINARY_DIR}/emulated)
add_library(tilefuse_cuda_emulated MODULE emulator/blas.cc emulator/dnn.cc emulator/gpu.cc emulator/nccl.cc emulator/threads.cc ${TILEFUSE_CUDA_KERNELS})
set_source_files_properties(${TILEFUSE_CUDA_KERNELS} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-O1;-fno-strict-aliasing")
target_link_libraries(tilefuse_cuda_emulated PRIVATE tilefuse_cuda_steps)
set_target_properties(tilefuse_cuda_emulated PROPERTIES OUTPUT_NAME tilefuse_cuda LIBRARY_OUTPUT_DIRECTORY ${folder})
file(MAKE_DIRECTORY ${folder})
foreach(library libtilefuse_mpi.so libtilefuse_runtime.so)
  file(CREATE_LINK ../lib/${library} ${folder}/${library} SYMBOLIC)
endforeach()

add_executable(tilefuse_gpu_tests
  attention_test.cc
  decoding_test.cc
  elementwise_test.cc
  gpu.cc
  matmul_test.cc
  ranks_test.cc
  session_test.cc
  spatial_test.cc
  ../ranks/ranks.cc
)
target_link_libraries(tilefuse_gpu_tests PRIVATE tilefuse_testing)
precompile_headers(tilefuse_gpu_tests test)
add_test(NAME tilefuse_gpu_tests COMMAND tilefuse_gpu_tests)
