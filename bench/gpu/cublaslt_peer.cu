// The peer: cuBLASLt with its bias epilogue and the quickest of the kernels that it suggests, and then
// LeakyRelu as a kernel of its own. Python gives it the memory and the stream.
#include <cublasLt.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;
constexpr int kCandidates = 8;

void check(int status) {
  if (status == 0) return;
  std::fprintf(stderr, "the peer has failed with status %d\n", status);
  std::exit(1);
}

template <class T>
__global__ void leaky_relu(uint4* words, int64_t count, float slope) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= count) return;
  uint4 word = words[index];
  for (T& value : reinterpret_cast<T(&)[sizeof word / sizeof(T)]>(word))
    value = static_cast<float>(value) < 0 ? static_cast<T>(static_cast<float>(value) * slope) : value;
  words[index] = word;
}

struct Layer {
  bool is_half;
  int64_t bytes;
  cublasLtHandle_t handle;
  cublasLtMatmulDesc_t operation;
  cublasLtMatrixLayout_t weights;
  cublasLtMatrixLayout_t rows;
  cublasLtMatmulHeuristicResult_t candidates[kCandidates];
  void* workspace;
};

Layer layer;

}  // namespace

// For rows times a square weight, which is given transposed. Gives the number of candidates.
extern "C" int prepare(bool is_half, int64_t rows, int64_t size, const void* bias) {
  if (!layer.handle) {
    check(cublasLtCreate(&layer.handle));
    check(cudaMalloc(&layer.workspace, kWorkspaceBytes));
  }
  const cudaDataType type = is_half ? CUDA_R_16F : CUDA_R_32F;
  const cublasOperation_t transposed = CUBLAS_OP_T;
  const cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_BIAS;
  layer.is_half = is_half;
  layer.bytes = rows * size * (is_half ? 2 : 4);
  check(cublasLtMatmulDescCreate(&layer.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  check(cublasLtMatmulDescSetAttribute(layer.operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                       sizeof transposed));
  check(cublasLtMatmulDescSetAttribute(layer.operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue,
                                       sizeof epilogue));
  check(
      cublasLtMatmulDescSetAttribute(layer.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, sizeof bias));
  check(cublasLtMatrixLayoutCreate(&layer.weights, type, size, size, size));
  check(cublasLtMatrixLayoutCreate(&layer.rows, type, size, rows, size));
  cublasLtMatmulPreference_t preference;
  check(cublasLtMatmulPreferenceCreate(&preference));
  check(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                             &kWorkspaceBytes, sizeof kWorkspaceBytes));
  int found = 0;
  check(cublasLtMatmulAlgoGetHeuristic(layer.handle, layer.operation, layer.weights, layer.rows, layer.rows,
                                       layer.rows, preference, kCandidates, layer.candidates, &found));
  check(cublasLtMatmulPreferenceDestroy(preference));
  return found;
}

// A slope of 1 is no activation.
extern "C" void enqueue(int candidate, const void* x, const void* weights, void* y, float slope,
                        cudaStream_t stream) {
  const float alpha = 1;
  const float beta = 0;
  check(cublasLtMatmul(layer.handle, layer.operation, &alpha, weights, layer.weights, x, layer.rows, &beta, y,
                       layer.rows, y, layer.rows, &layer.candidates[candidate].algo, layer.workspace,
                       kWorkspaceBytes, stream));
  if (slope == 1) return;
  const int64_t words = layer.bytes / sizeof(uint4);
  const auto kernel = layer.is_half ? leaky_relu<__half> : leaky_relu<float>;
  kernel<<<(words + 255) / 256, 256, 0, stream>>>(static_cast<uint4*>(y), words, slope);
  check(cudaGetLastError());
}
