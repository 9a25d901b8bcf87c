#include "ir/ops/matmul.h"

#include <fmt/format.h>

#include <algorithm>

#include "ir/ops/elementwise.h"
#include "support/error.h"

namespace tilefuse::ir {
namespace {

TensorView matrix_at(const TensorView& tensor, const Extents& batch) {
  const size_t rows = tensor.rank() - 2;
  return {tensor.type,
          {tensor.shape[rows], tensor.shape[rows + 1]},
          {tensor.strides[rows], tensor.strides[rows + 1]},
          tensor.address(batch)};
}

// Sums in `Wide`: double for floats, and uint64_t, which wraps, for integers.
template <class Wide>
void multiply_matrices(const TensorView& a, const TensorView& b, const TensorView& product) {
  const ElementType wide_type = std::is_integral_v<Wide> ? ElementType::kUint64 : ElementType::kFloat64;
  std::vector<Wide> left(a.count());
  std::vector<Wide> right(b.count());
  std::vector<Wide> sums(product.count());
  copy_elements(a, TensorView::dense(wide_type, a.shape, left.data()));
  copy_elements(b, TensorView::dense(wide_type, b.shape, right.data()));

  const int64_t depth = b.shape[0];
  const int64_t columns = b.shape[1];
  for (int64_t m = 0; m < a.shape[0]; ++m) {
    for (int64_t k = 0; k < depth; ++k) {
      const Wide factor = left[m * depth + k];
      for (int64_t n = 0; n < columns; ++n) sums[m * columns + n] += factor * right[k * columns + n];
    }
  }
  copy_elements(TensorView::dense(wide_type, product.shape, sums.data()), product);
}

}  // namespace

Type infer_product(Inference& inference, const Type& a, const Type& b) {
  if (a.element != b.element || a.element == ElementType::kBool || a.rank() < 2 || b.rank() < 2) {
    fail(ErrorKind::kInvalidModel, "{} cannot be multiplied by {}", a, b);
  }
  if (a.shape.back() != b.shape[b.rank() - 2]) {
    inference.require_equal(
        a.shape.back(), b.shape[b.rank() - 2],
        fmt::format("the inner sizes of {} and {} differ", format_shape(a.shape), format_shape(b.shape)));
  }
  Shape shape =
      inference.broadcast({a.shape.begin(), a.shape.end() - 2}, {b.shape.begin(), b.shape.end() - 2});
  shape.push_back(a.shape[a.rank() - 2]);
  shape.push_back(b.shape.back());
  return {a.element, shape};
}

Tensor evaluate_product(const TensorView& a, const TensorView& b) {
  const Extents batch = broadcast_extents(a.shape.first(a.rank() - 2), b.shape.first(b.rank() - 2));
  Extents shape = batch;
  shape.push_back(a.shape[a.rank() - 2]);
  shape.push_back(b.shape.back());
  Tensor product = Tensor::allocate(a.type, shape);
  if (product.count() == 0) return product;

  const TensorView left = broadcast_batch(a, shape);
  const TensorView right = broadcast_batch(b, shape);
  const auto multiply = is_float(a.type) ? multiply_matrices<double> : multiply_matrices<uint64_t>;
  for_each_index(batch, [&](const Extents& index) {
    multiply(matrix_at(left, index), matrix_at(right, index), matrix_at(product, index));
  });
  return product;
}

TensorView broadcast_batch(const TensorView& operand, const Extents& result) {
  Extents shape = result;
  std::copy(operand.shape.end() - 2, operand.shape.end(), shape.end() - 2);
  return operand.broadcast_to(shape);
}

Types MatMul::infer(Inference& inference) const {
  const std::span<const Type> inputs = inference.inputs_at_least(kOperands);
  const Type product = infer_product(inference, inputs[0], inputs[1]);
  return {infer_epilogue(inference, epilogue, product, inputs.subspan(kOperands))};
}

void MatMul::evaluate(const Evaluation& evaluation) const {
  const Tensor product = evaluate_product(evaluation.inputs[0], evaluation.inputs[1]);
  evaluate_epilogue(epilogue, product, evaluation.inputs.subspan(kOperands), evaluation.output());
}

}  // namespace tilefuse::ir
