// ONNX's own operators on quantized tensors.
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/registry.h"
#include "ir/ops/reductions.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;
using enum ElementType;
using enum ir::Function;

ir::QuantizedTensor<Value*> parts_of(NodeView& node) {
  return {node.input(0), node.input(1), node.optional_input(2)};
}

ir::Axes align(NodeView& node, ir::QuantizedTensor<Value*>& parts) {
  if (!is_float(parts.scale->element()))
    fail(ErrorKind::kUnsupported, "its scale is {}, not a float", parts.scale->element());
  return align_to_axis(node, parts, node.integer("axis", 1), extent_attribute(node, "block_size", 0));
}

void require_zero_point_type(const Value* zero_point, ElementType codes) {
  if (zero_point && zero_point->element() != codes) {
    fail(ErrorKind::kInvalidModel, "the zero point is {}, but the codes are {}", zero_point->element(),
         codes);
  }
}

Results dequantize_linear(NodeView& node) {
  ir::QuantizedTensor<Value*> parts = parts_of(node);
  const ir::Axes block = align(node, parts);
  const ElementType codes = parts.codes->element();
  if (is_float(codes) && bits_of(codes) > 8) fail(ErrorKind::kInvalidModel, "it cannot dequantize {}", codes);
  require_zero_point_type(parts.zero_point, codes);
  const ElementType to = type_attribute(node, "output_dtype").value_or(parts.scale->element());
  if (!ir::is_float32_or_half(to)) {
    fail(ErrorKind::kInvalidModel, "its result would be {}: set output_dtype to float, float16 or bfloat16",
         to);
  }
  return dequantize(node, parts, block, to);
}

Results quantize_linear(NodeView& node) {
  ir::QuantizedTensor<Value*> parts = parts_of(node);
  const ir::Axes block = align(node, parts);
  auto& [x, scale, zero_point, unused] = parts;
  const ElementType codes =
      type_attribute(node, "output_dtype").value_or(zero_point ? zero_point->element() : kUint8);
  require_zero_point_type(zero_point, codes);
  if (codes == kBool || codes == kFloat8E8m0 || bits_of(codes) > (is_float(codes) ? 8 : 16)) {
    fail(ErrorKind::kInvalidModel, "it cannot quantize to {}", codes);
  }

  // With the blocks on an axis of their own, a scale broadcasts over its block.
  const ir::Shape shape = x->shape();
  const int64_t axis = std::ranges::find_if(block, [](int64_t extent) { return extent > 1; }) - block.begin();
  const bool is_blocked = axis < std::ssize(block);
  if (is_blocked) {
    x = split_into_blocks(node, x, axis, block[axis]);
    scale = split_into_blocks(node, scale, axis, 1);
    if (zero_point) zero_point = split_into_blocks(node, zero_point, axis, 1);
  }

  // The quotient is rounded to its own type before it is rounded to a code.
  const bool is_in_half = x->element() == scale->element() && bits_of(x->element()) == 16;
  const ElementType precision =
      type_attribute(node, "precision").value_or(is_in_half ? x->element() : kFloat32);
  if (!is_float(precision)) fail(ErrorKind::kInvalidModel, "its precision is {}, not a float", precision);
  const ElementType work = precision == kFloat64 ? kFloat64 : kFloat32;
  const auto in_precision = [&](Value* value) { return node.cast(node.cast(value, precision), work); };
  Value* quotient = in_precision(node.apply(kDiv, {in_precision(x), in_precision(scale)}));

  Value* y = node.flag("saturate", true) || is_integer(codes)
                 ? round_to_codes(node, quotient, zero_point, codes)
                 : node.cast(quotient, codes);
  return is_blocked ? join_blocks(node, y, axis, shape[axis]) : y;
}

// The least or the greatest of x and 0. Each row goes first, so that threads can share the work.
Value* extreme(NodeView& node, Value* x, ir::Reduction reduction) {
  const ir::Size columns = x->rank() > 0 ? x->shape().back() : 1;
  const ir::Size rows = x->rank() > 0 ? ir::product(std::span(x->shape()).first(x->rank() - 1)) : 1;
  x = node.add(ir::Reduce{reduction, {1}}, {node.reshape(x, {rows, columns})});
  x = node.reshape(node.add(ir::Reduce{reduction, {0}}, {x}), {});
  return node.apply(ir::monoid_of(reduction, kFloat32).combine, {x, node.scalar(0, x)});
}

Results dynamic_quantize_linear(NodeView& node) {
  Value* x = node.input(0);
  require_type(x, "input", {kFloat32});
  Value* low = extreme(node, x, ir::Reduction::kMin);
  Value* range = node.apply(kSub, {extreme(node, x, ir::Reduction::kMax), low});
  Value* scale = node.apply(kDiv, {range, node.scalar(255, x)});
  scale = node.apply(kSelect, {node.apply(kEqual, {range, node.scalar(0, x)}), node.scalar(1, x), scale});
  Value* zero_point =
      round_to_codes(node, node.apply(kDiv, {node.apply(kNeg, {low}), scale}), nullptr, kUint8);
  return ir::Values{round_to_codes(node, node.apply(kDiv, {x, scale}), zero_point, kUint8), scale,
                    zero_point};
}

enum class Side { kLeft, kRight };

// A scale or a zero point for a whole operand, or for each row on the left or column on the right.
Value* by_line(NodeView& node, Value* parameter, std::string_view role, const Value* operand, Side side) {
  if (parameter->type().count() == 1) return node.reshape(parameter, {});
  if (parameter->rank() == 1 && side == Side::kLeft)
    parameter = node.reshape(parameter, {parameter->shape()[0], 1});
  const size_t depth_from_end = side == Side::kLeft ? 1 : 2;
  if (operand->rank() < 2 ||
      (parameter->rank() >= depth_from_end && parameter->shape()[parameter->rank() - depth_from_end] != 1)) {
    fail(ErrorKind::kInvalidModel, "the {} is {}, which is not one for each {} of {}", role,
         parameter->type(), side == Side::kLeft ? "row" : "column", operand->type());
  }
  with_context(fmt::format("its {}", role), [&] { node.require_broadcasts_to(parameter, operand); });
  return parameter;
}

Value* less_zero_point(NodeView& node, Value* codes, Value* zero_point, Side side, ElementType to) {
  require_zero_point_type(zero_point, codes->element());
  if (zero_point) zero_point = by_line(node, zero_point, "zero point", codes, side);
  Value* one = node.constant(ir::Tensor::scalar(to, ir::Scalar::integer(1)));
  return dequantize(node, {codes, one, zero_point}, ir::Axes(codes->rank(), kBroadcast), to);
}

// (a - a_zero) · (b - b_zero), in int32 unless one of them is FP8.
Value* multiply_codes(NodeView& node, Value* a, Value* a_zero, Value* b, Value* b_zero) {
  const ElementType to = is_float(a->element()) || is_float(b->element()) ? kFloat32 : kInt32;
  Value* left = less_zero_point(node, a, a_zero, Side::kLeft, to);
  return multiply(node, left, less_zero_point(node, b, b_zero, Side::kRight, to));
}

Results matmul_integer(NodeView& node) {
  for (const size_t operand : {0, 1}) require_type(node.input(operand), "operand", {kInt8, kUint8});
  return multiply_codes(node, node.input(0), node.optional_input(2), node.input(1), node.optional_input(3));
}

Results qlinear_matmul(NodeView& node) {
  const auto scale_of = [&](size_t operand, Side side) {
    return node.cast(by_line(node, node.input(operand + 1), "scale", node.input(operand), side), kFloat32);
  };
  for (const size_t codes : {0, 3, 7}) {
    require_type(node.input(codes), codes == 7 ? "result" : "operand",
                 {kInt8, kUint8, kFloat8E4m3fn, kFloat8E4m3fnuz, kFloat8E5m2, kFloat8E5m2fnuz});
  }
  Value* product = multiply_codes(node, node.input(0), node.input(2), node.input(3), node.input(5));
  Value* zero_point = by_line(node, node.input(7), "zero point", product, Side::kLeft);
  Value* scale = node.cast(by_line(node, node.input(6), "scale", product, Side::kLeft), kFloat32);
  Value* both = node.apply(kMul, {scale_of(0, Side::kLeft), scale_of(3, Side::kRight)});
  Value* factor = node.apply(kDiv, {both, scale});
  node.require_broadcasts_to(factor, product);
  return round_to_codes(node, node.apply(kMul, {node.cast(product, kFloat32), factor}), zero_point,
                        zero_point->element());
}

}  // namespace

OperatorTable quantized_operators() {
  return {
      {"DequantizeLinear", dequantize_linear}, {"DynamicQuantizeLinear", dynamic_quantize_linear},
      {"MatMulInteger", matmul_integer},       {"QLinearMatMul", qlinear_matmul},
      {"QuantizeLinear", quantize_linear},
  };
}

}  // namespace tilefuse::frontend
