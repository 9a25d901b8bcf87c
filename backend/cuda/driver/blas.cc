// cuBLASLt's matrices are column-major, so it is asked for the transposed product: result' = b' · a'.
#include "backend/cuda/driver/blas.h"

#include <cublasLt.h>

#include <bit>

#include "backend/cuda/driver/shared_library.h"

namespace tilefuse::cuda {
namespace {

// What NVIDIA recommends from Hopper on.
constexpr uint64_t kWorkspaceBytes = 32 << 20;

struct Library : SharedLibrary {
  Library() : SharedLibrary(fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR)) {}

  LIBRARY_FUNCTION(cublasLtCreate);
  LIBRARY_FUNCTION(cublasLtDestroy);
  LIBRARY_FUNCTION(cublasLtGetStatusString);
  LIBRARY_FUNCTION(cublasLtMatmul);
  LIBRARY_FUNCTION(cublasLtMatmulAlgoGetHeuristic);
  LIBRARY_FUNCTION(cublasLtMatmulDescCreate);
  LIBRARY_FUNCTION(cublasLtMatmulDescDestroy);
  LIBRARY_FUNCTION(cublasLtMatmulDescSetAttribute);
  LIBRARY_FUNCTION(cublasLtMatmulPreferenceCreate);
  LIBRARY_FUNCTION(cublasLtMatmulPreferenceDestroy);
  LIBRARY_FUNCTION(cublasLtMatmulPreferenceSetAttribute);
  LIBRARY_FUNCTION(cublasLtMatrixLayoutCreate);
  LIBRARY_FUNCTION(cublasLtMatrixLayoutDestroy);
  LIBRARY_FUNCTION(cublasLtMatrixLayoutSetAttribute);
};

const Library& library() {
  static const Library loaded;
  return loaded;
}

void check(cublasStatus_t status, std::string_view action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorKind::kOutOfMemory : ErrorKind::kDevice,
       "cuBLASLt cannot {}: {}", action, library().cublasLtGetStatusString(status));
}

template <class T, class... Parameters>
std::shared_ptr<T> create(cublasStatus_t (*make)(T**, Parameters...), cublasStatus_t (*destroy)(T*),
                          std::type_identity_t<Parameters>... arguments) {
  T* handle = nullptr;
  check(make(&handle, arguments...), "start");
  return {handle, destroy};
}

// Each attribute has one type, whose size is checked.
template <class T, class Name>
void set(cublasStatus_t (*setter)(T*, Name, const void*, size_t), const std::shared_ptr<T>& object, Name name,
         const auto& value) {
  check(setter(object.get(), name, static_cast<const void*>(&value), sizeof value), "take an attribute");
}

cudaDataType data_type(const Gemm& gemm, const Gemm::Matrix& matrix) {
  return matrix.scales                        ? CUDA_R_8F_E4M3
         : gemm.type == ElementType::kFloat32 ? CUDA_R_32F
         : gemm.type == ElementType::kFloat16 ? CUDA_R_16F
                                              : CUDA_R_16BF;
}

// Of a row-major matrix of this shape, or of its transpose.
auto layout_of(const Gemm& gemm, const Gemm::Matrix& matrix, int64_t rows, int64_t columns) {
  const Library& lt = library();
  if (matrix.has_dense_rows) std::swap(rows, columns);
  auto layout = create(lt.cublasLtMatrixLayoutCreate, lt.cublasLtMatrixLayoutDestroy, data_type(gemm, matrix),
                       rows, columns, matrix.pitch);
  if (gemm.batch == 1) return layout;
  set(lt.cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
      static_cast<int32_t>(gemm.batch));
  set(lt.cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
      matrix.batch_stride);
  return layout;
}

auto operation_of(const Gemm& gemm) {
  const Library& lt = library();
  auto operation = create(lt.cublasLtMatmulDescCreate, lt.cublasLtMatmulDescDestroy,
                          gemm.allows_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const auto set_own = [&](cublasLtMatmulDescAttributes_t name, const auto& value) {
    set(lt.cublasLtMatmulDescSetAttribute, operation, name, value);
  };
  set_own(CUBLASLT_MATMUL_DESC_TRANSA, gemm.b.has_dense_rows ? CUBLAS_OP_N : CUBLAS_OP_T);
  set_own(CUBLASLT_MATMUL_DESC_TRANSB, gemm.a.has_dense_rows ? CUBLAS_OP_N : CUBLAS_OP_T);
  if (gemm.a.scales) {
    set_own(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F});
    set_own(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.b.scales);
    set_own(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F});
    set_own(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.a.scales);
  }
  if (!gemm.bias) return operation;
  set_own(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  set_own(CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias);
  return operation;
}

// The heuristics see no pointers, and would take each to be on a boundary of 256 bytes.
uint32_t alignment_of(const Gemm& gemm, const Gemm::Matrix& matrix) {
  const int64_t strides = (matrix.pitch | (gemm.batch > 1 ? matrix.batch_stride : 0)) *
                          (matrix.scales ? 1 : bits_of(gemm.type) / 8);
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(matrix.data) | strides | 256U);
}

}  // namespace

Blas::Blas(const Gpu& gpu)
    : handle_(create(library().cublasLtCreate, library().cublasLtDestroy)),
      workspace_(gpu.allocate(kWorkspaceBytes)) {}

std::function<void()> Blas::prepare(const Gemm& gemm, const Stream& stream) const {
  const Library& lt = library();
  const Gemm::Matrix result{gemm.result, gemm.columns, true, gemm.rows * gemm.columns};
  Gemm::Matrix addend = result;
  if (gemm.addend) addend.data = gemm.addend;

  const auto preference = create(lt.cublasLtMatmulPreferenceCreate, lt.cublasLtMatmulPreferenceDestroy);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, const auto& value) {
    set(lt.cublasLtMatmulPreferenceSetAttribute, preference, name, value);
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  // The other schemes would add the parts of K in the result's own type.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(gemm, gemm.b));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(gemm, gemm.a));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(gemm, addend));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(gemm, result));

  auto* const handle = static_cast<cublasLtHandle_t>(handle_.get());
  const auto operation = operation_of(gemm);
  const auto a = layout_of(gemm, gemm.a, gemm.rows, gemm.depth);
  const auto b = layout_of(gemm, gemm.b, gemm.depth, gemm.columns);
  const auto c = layout_of(gemm, result, gemm.rows, gemm.columns);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const std::string action = fmt::format("multiply {} matrices of {}x{}x{}", name_of(gemm.type), gemm.rows,
                                         gemm.columns, gemm.depth);
  check(lt.cublasLtMatmulAlgoGetHeuristic(handle, operation.get(), b.get(), a.get(), c.get(), c.get(),
                                          preference.get(), 1, &best, &found),
        action);
  check(found == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : best.state, action);

  return [=, &stream, workspace = workspace_.get()] {
    const float alpha = 1;
    const float beta = gemm.addend ? 1 : 0;
    check(library().cublasLtMatmul(handle, operation.get(), &alpha, gemm.b.data, b.get(), gemm.a.data,
                                   a.get(), &beta, addend.data, c.get(), gemm.result, c.get(), &best.algo,
                                   workspace, kWorkspaceBytes, static_cast<cudaStream_t>(stream.handle())),
          action);
  };
}

}  // namespace tilefuse::cuda
