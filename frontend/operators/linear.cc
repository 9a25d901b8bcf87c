// Matrix products.
#include "frontend/operators/registry.h"
#include "ir/ops/matmul.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;

// A vector is a row on the left and a column on the right; the product loses that axis again.
Results matmul(NodeView& node) {
  Value* a = node.input(0);
  Value* b = node.input(1);
  Value* left = a->rank() == 1 ? node.reshape(a, {1, a->shape()[0]}) : a;
  Value* right = b->rank() == 1 ? node.reshape(b, {b->shape()[0], 1}) : b;
  Value* product = node.add(ir::MatMul{}, {left, right});
  ir::Shape shape = product->shape();
  if (a->rank() == 1) shape.erase(shape.end() - 2);
  if (b->rank() == 1) shape.pop_back();
  return node.reshape(product, shape);
}

Results gemm(NodeView& node) {
  const auto operand = [&](size_t position, std::string_view transposed) {
    Value* matrix = node.input(position);
    if (matrix->rank() != 2) fail(ErrorKind::kInvalidModel, "{} is not a matrix", matrix->type());
    return node.flag(transposed) ? node.add(ir::Transpose{{1, 0}}, {matrix}) : matrix;
  };
  const auto scaled = [&](Value* value, float factor) {
    if (factor == 1) return value;
    // Integer operands may have a fractional factor.
    Value* wide = is_float(value->element()) ? value : node.cast(value, ElementType::kFloat64);
    return node.cast(node.apply(ir::Function::kMul, {wide, node.scalar(factor, wide)}), value->element());
  };
  Value* product =
      scaled(node.add(ir::MatMul{}, {operand(0, "transA"), operand(1, "transB")}), node.real("alpha", 1));
  Value* addend = node.optional_input(2);
  const float beta = node.real("beta", 1);
  // As in BLAS, a beta of 0 leaves C unread, NaN and all.
  return addend && beta != 0 ? node.apply(ir::Function::kAdd, {product, scaled(addend, beta)}) : product;
}

}  // namespace

OperatorTable linear_operators() { return {{"Gemm", gemm}, {"MatMul", matmul}}; }

}  // namespace tilefuse::frontend
