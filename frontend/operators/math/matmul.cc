// Matrix products, and determinants.
#include "ir/ops/matmul.h"
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/registry.h"
#include "ir/ops/determinant.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;

Results matmul(NodeView& node) { return multiply(node, node.input(0), node.input(1)); }

Results determinant(NodeView& node) { return node.add(ir::Determinant{}, {node.input(0)}); }

Results gemm(NodeView& node) {
  const auto operand = [&](size_t position, std::string_view transposed) {
    Value* matrix = node.input(position);
    if (matrix->rank() != 2) fail(ErrorKind::kInvalidModel, "{} is not a matrix", matrix->type());
    return node.flag(transposed) ? node.add(ir::Transpose{{1, 0}}, {matrix}) : matrix;
  };
  Value* product = node.add(ir::MatMul{}, {operand(0, "transA"), operand(1, "transB")});
  const float alpha = node.real("alpha", 1);
  const float beta = node.real("beta", 1);
  // As in BLAS, a beta of 0 leaves C unread, NaN and all.
  Value* given = node.optional_input(2);
  if (node.opset() < 7 && !node.flag("broadcast") && given)
    require_shape(node, given, "addend", product->shape());
  Value* addend = beta == 0 ? nullptr : given;

  // The factors are float32, and must not be rounded to a narrower or an integer type.
  const ElementType type = product->element();
  const bool is_scaled = alpha != 1 || (addend && beta != 1);
  const ElementType work = !is_scaled                     ? type
                           : ir::is_float32_or_half(type) ? ElementType::kFloat32
                                                          : ElementType::kFloat64;
  const auto scaled = [&](Value* value, float factor) {
    if (value->element() != type)
      fail(ErrorKind::kInvalidModel, "C is {}, but the product is {}", value->element(), type);
    value = node.cast(value, work);
    return factor == 1 ? value : node.apply(ir::Function::kMul, {value, node.scalar(factor, value)});
  };
  Value* result = scaled(product, alpha);
  if (addend) {
    node.require_broadcasts_to(addend, product);
    result = node.apply(ir::Function::kAdd, {result, scaled(addend, beta)});
  }
  return node.cast(result, type);
}

}  // namespace

// A vector is a row on the left and a column on the right; the product loses that axis again.
Value* multiply(NodeView& node, Value* a, Value* b, const ir::MatMul& op) {
  Value* left = a->rank() == 1 ? node.reshape(a, {1, a->shape()[0]}) : a;
  Value* right = b->rank() == 1 ? node.reshape(b, {b->shape()[0], 1}) : b;
  Value* product = node.add(op, {left, right});
  ir::Shape shape = product->shape();
  if (a->rank() == 1) shape.erase(shape.end() - 2);
  if (b->rank() == 1) shape.pop_back();
  return node.reshape(product, shape);
}

OperatorTable linear_operators() { return {{"Det", determinant}, {"Gemm", gemm}, {"MatMul", matmul}}; }

}  // namespace tilefuse::frontend
