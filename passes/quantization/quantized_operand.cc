#include "passes/quantization/quantized_operand.h"

#include <algorithm>

#include "ir/ops/quantized.h"
#include "ir/ops/views.h"

namespace tilefuse::passes {

using ir::Value;

std::optional<QuantizedOperand> QuantizedOperand::of(const Value* value) {
  const auto* op = value->producer_as<ir::Dequantize>();
  if (!op) return std::nullopt;
  return QuantizedOperand{op->encoding, op->operand<Value*>(value->producer()->inputs())};
}

QuantizedOperand QuantizedOperand::unscaled(ir::Graph& graph, Value* codes, ElementType decoded) {
  const ir::Tensor one = ir::Tensor::scalar(ElementType::kFloat32, ir::Scalar::real(1));
  const ir::Axes block(codes->rank(), ir::Encoding::kWhole);
  const ir::Extents blocks = ir::evaluate(ir::blocks_of(codes->shape(), block), {});
  return {{true, block, decoded}, {codes, graph.add_constant({one.broadcast_to(blocks), one.owner})}};
}

std::vector<Value**> QuantizedOperand::block_parameters() {
  std::vector<Value**> all;
  if (encoding.has_scale) all.push_back(&parts.scale);
  if (encoding.has_zero_point && parts.zero_point->rank() > 0) all.push_back(&parts.zero_point);
  return all;
}

QuantizedOperand QuantizedOperand::transposed(ir::Graph& graph) const {
  QuantizedOperand result = *this;
  std::ranges::reverse(result.encoding.block);
  result.parts.codes = graph.add(ir::Transpose{{1, 0}}, {parts.codes});
  for (Value** part : result.block_parameters()) *part = graph.add(ir::Transpose{{1, 0}}, {*part});
  return result;
}

Value* QuantizedOperand::dequantize(ir::Graph& graph, const ir::Origins& origins) const {
  return graph.add(ir::Dequantize{encoding}, encoding.inputs(parts), origins);
}

template <class Op>
ProductNode<Op> ProductNode<Op>::of(const ir::Node& node) {
  const Op& op = *node.op().as<Op>();
  const ir::Values& inputs = node.inputs();
  return {op,
          {op.a, op.template left<Value*>(inputs)},
          {op.b, op.template right<Value*>(inputs)},
          {inputs.begin() + op.EncodedOperands::operand_count(), inputs.end()}};
}

template <class Op>
Op ProductNode<Op>::encoded_op() const {
  Op whole = op;
  whole.a = a.encoding;
  whole.b = b.encoding;
  return whole;
}

template <class Op>
ir::Values ProductNode<Op>::inputs() const {
  ir::Values all{a.parts.codes, b.parts.codes};
  for (const QuantizedOperand* operand : {&a, &b}) {
    const ir::Values own = operand->encoding.inputs(operand->parts);
    all.insert(all.end(), own.begin() + 1, own.end());
  }
  all.insert(all.end(), sides.begin(), sides.end());
  return all;
}

template <class Op>
Value* ProductNode<Op>::add_to(ir::Graph& graph, const ir::Origins& origins) const {
  return graph.add(encoded_op(), inputs(), origins);
}

template struct ProductNode<ir::Conv>;
template struct ProductNode<ir::MatMul>;

}  // namespace tilefuse::passes
