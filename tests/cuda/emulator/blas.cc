// cuBLASLt by the IR's plain definitions.
#include "backend/cuda/driver/blas.h"

#include "ir/ops/elementwise.h"
#include "ir/ops/matmul.h"
#include "support/error.h"
#include "tests/cuda/emulator/streams.h"

namespace tilefuse::cuda {
namespace {

ir::Tensor floats_of(const Gemm& gemm, const Gemm::Matrix& matrix, int64_t rows, int64_t columns) {
  if (matrix.pitch < (matrix.has_dense_rows ? columns : rows))
    fail(ErrorKind::kDevice, "a matrix overlaps itself");
  const ir::Extents strides{matrix.batch_stride, matrix.has_dense_rows ? matrix.pitch : 1,
                            matrix.has_dense_rows ? 1 : matrix.pitch};
  return ir::Tensor{{gemm.type, {gemm.batch, rows, columns}, strides, matrix.data}}.cast(
      ElementType::kFloat32);
}

void multiply(const Gemm& gemm) {
  const ir::Tensor sums = ir::evaluate_product(floats_of(gemm, gemm.a, gemm.rows, gemm.depth),
                                               floats_of(gemm, gemm.b, gemm.depth, gemm.columns));
  for (const auto& [data, shape] :
       {std::pair(gemm.bias, ir::Extents{gemm.columns}), std::pair(gemm.addend, sums.shape)}) {
    const std::array<ir::TensorView, 2> terms{sums, ir::TensorView::dense(gemm.type, shape, data)};
    if (data) ir::Elementwise{ir::Function::kAdd}.evaluate({terms, std::span(terms).first(1)});
  }
  ir::copy_elements(sums, ir::TensorView::dense(gemm.type, sums.shape, gemm.result));
}

}  // namespace

Blas::Blas(const Gpu& /*gpu*/) {}

std::function<void()> Blas::prepare(const Gemm& gemm, const Stream& /*stream*/) const {
  return [gemm] { emulator::enqueue([gemm] { multiply(gemm); }); };
}

}  // namespace tilefuse::cuda
