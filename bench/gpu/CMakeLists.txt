find_package(CUDAToolkit REQUIRED)
add_library(cublaslt_peer MODULE cublaslt_peer.cu)
target_link_libraries(cublaslt_peer PRIVATE CUDA::cublasLt)
