// Products of 8-bit codes that come with their scales.
#include "frontend/operators/microsoft/operators.h"

namespace tilefuse::frontend::microsoft {
namespace {

using ir::Value;
using enum ElementType;
using enum ir::Function;

Results matmul_integer_to_float(NodeView& node) {
  Value* product = multiply_quantized(node, {node.input(0), node.input(2), node.optional_input(4)},
                                      {node.input(1), node.input(3), node.optional_input(5)});
  return plus_bias(node, product, node.optional_input(6));
}

Results dynamic_quantize_matmul(NodeView& node) {
  const ir::Values a = spell_all(node, "DynamicQuantizeLinear", {node.input(0)}, {}, 3);
  Value* product =
      multiply_quantized(node, {a[0], a[1], a[2]}, {node.input(1), node.input(2), node.optional_input(3)});
  return plus_bias(node, product, node.optional_input(4));
}

// The bias is in the units of the integer sums. Without a scale for it, the result stays in float32.
Results quantized_gemm(NodeView& node) {
  const auto operand = [&](size_t position, std::string_view transposed) -> ir::QuantizedTensor<Value*> {
    Value* codes = node.input(position);
    require_rank(codes, "operand", 2);
    require_type(node.input(position + 1), "scale", {kFloat32});
    return {node.flag(transposed) ? swap_axes(node, codes, 0, 1) : codes, node.input(position + 1),
            node.input(position + 2)};
  };
  ir::QuantizedTensor<Value*> a = operand(0, "transA");
  const ir::QuantizedTensor<Value*> b = operand(3, "transB");
  node.require_equal(a.scale->type().count(), 1, "its input's scale is not one number");
  a.scale = with(node, kMul, a.scale, node.real("alpha", 1));

  Value* y = multiply_quantized(node, a, b);
  if (Value* bias = node.optional_input(6)) {
    require_type(bias, "bias", {kInt32});
    with_context("its bias", [&] { node.require_broadcasts_to(bias, y); });
    y = node.apply(kAdd,
                   {y, node.apply(kMul, {node.cast(bias, kFloat32), node.apply(kMul, {a.scale, b.scale})})});
  }
  if (!node.optional_input(7) && !node.optional_input(8)) return y;
  return quantize_whole(node, y, node.input(7), node.input(8), a.codes->element());
}

}  // namespace

OperatorTable integer_product_operators() {
  return {
      {"com.microsoft.DynamicQuantizeMatMul", dynamic_quantize_matmul},
      {"com.microsoft.MatMulIntegerToFloat", matmul_integer_to_float},
      {"com.microsoft.QGemm", quantized_gemm},
  };
}

}  // namespace tilefuse::frontend::microsoft
