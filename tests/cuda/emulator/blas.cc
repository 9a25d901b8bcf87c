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
  const ElementType type = matrix.scales ? ElementType::kFloat8E4m3fn : gemm.type;
  return ir::Tensor{{type, {gemm.batch, rows, columns}, strides, matrix.data}}.cast(ElementType::kFloat32);
}

// What the library asks of FP8 operands with scales for blocks.
bool suits_scales(const Gemm& gemm) {
  uintptr_t bits = gemm.a.pitch | gemm.b.pitch;
  for (const std::byte* data : {gemm.a.data, gemm.b.data, gemm.a.scales, gemm.b.scales, gemm.result})
    bits |= reinterpret_cast<uintptr_t>(data);
  return bits % 16 == 0 && gemm.a.has_dense_rows && !gemm.b.has_dense_rows && gemm.b.scales &&
         gemm.rows % 4 == 0 && gemm.columns % 4 == 0 && gemm.batch == 1;
}

void apply_scales(const Gemm& gemm, const ir::Tensor& a, const ir::Tensor& b) {
  constexpr int64_t kBlock = Gemm::kScaleBlock;
  const int64_t pitch = round_up(ceil_div(gemm.depth, kBlock), 4);
  for (int64_t k = 0; k < gemm.depth; ++k) {
    for (int64_t row = 0; row < gemm.rows; ++row)
      at<float>(a.data, row * gemm.depth + k) *= at<float>(gemm.a.scales, k / kBlock * gemm.rows + row);
    for (int64_t column = 0; column < gemm.columns; ++column)
      at<float>(b.data, k * gemm.columns + column) *=
          at<float>(gemm.b.scales, column / kBlock * pitch + k / kBlock);
  }
}

void multiply(const Gemm& gemm) {
  const ir::Tensor a = floats_of(gemm, gemm.a, gemm.rows, gemm.depth);
  const ir::Tensor b = floats_of(gemm, gemm.b, gemm.depth, gemm.columns);
  if (gemm.a.scales) apply_scales(gemm, a, b);
  const ir::Tensor sums = ir::evaluate_product(a, b);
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
  if (gemm.a.scales && !suits_scales(gemm))
    fail(ErrorKind::kDevice, "cuBLASLt would refuse these FP8 matrices");
  return [gemm] { emulator::enqueue([gemm] { multiply(gemm); }); };
}

}  // namespace tilefuse::cuda
