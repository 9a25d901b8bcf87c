// The QLinear operators, each of which is a float operator between a dequantization and a quantization.
#include "frontend/operators/microsoft/operators.h"
#include "ir/ops/indexing.h"

namespace tilefuse::frontend::microsoft {
namespace {

using ir::Value;
using enum ir::Function;

// Of the codes at this position, which their scale and zero point follow.
Value* values_at(NodeView& node, size_t position) {
  return dequantize_whole(
      node, {node.input(position), node.input(position + 1), node.optional_input(position + 2)});
}

// With the scale at this position and the zero point after it, in codes like those of the input `like`.
Value* codes_at(NodeView& node, Value* y, size_t position, size_t like = 0) {
  return quantize_whole(node, y, node.input(position), node.optional_input(position + 1),
                        node.input(like)->element());
}

using Operation = Value* (*)(NodeView & node, Value* x);

OperatorImporter unary(Operation operation) {
  return [=](NodeView& node) { return codes_at(node, operation(node, values_at(node, 0)), 3); };
}

OperatorImporter binary(ir::Function function) {
  return [=](NodeView& node) {
    Value* left = values_at(node, 0);
    return codes_at(node, node.apply(function, {left, values_at(node, 3)}), 6);
  };
}

Value* sigmoid(NodeView& node, Value* x) { return node.apply(kSigmoid, {x}); }

Value* leaky_relu(NodeView& node, Value* x) {
  return spell(node, "LeakyRelu", {x}, {{"alpha", node.real("alpha", 0.01F)}});
}

// The attribute `opset` says what its axis means.
Value* softmax(NodeView& node, Value* x) {
  NodeView plain =
      node.delegate(node.attribute<int64_t>("opset"), {x}, {{"axis", node.integer("axis", -1)}}, 1);
  return import_as("Softmax", plain);
}

// An operator of ONNX's on an image, which the attribute `channels_last` may say is in another layout.
Value* on_image(NodeView& node, std::string_view type, ir::Values inputs) {
  const bool has_channels_last = node.flag("channels_last");
  if (has_channels_last) inputs.front() = channels_first(node, inputs.front());
  Value* y = spell(node, type, inputs, window_attributes(node));
  return has_channels_last ? channels_last(node, y) : y;
}

Value* average_pool(NodeView& node, Value* x) { return on_image(node, "AveragePool", {x}); }
Value* global_average_pool(NodeView& node, Value* x) { return on_image(node, "GlobalAveragePool", {x}); }

Results conv(NodeView& node) {
  ir::Values inputs{node.input(0)};
  while (inputs.size() < node.input_count()) inputs.push_back(node.optional_input(inputs.size()));
  return on_image(node, "QLinearConv", std::move(inputs));
}

Results concat(NodeView& node) {
  constexpr size_t kFirstPart = 2;
  ir::Values parts{values_at(node, kFirstPart)};
  for (size_t next = kFirstPart + 3; next < node.input_count(); next += 3)
    parts.push_back(values_at(node, next));
  const int64_t axis = resolve_axis(node.attribute<int64_t>("axis"), parts.front()->rank());
  return codes_at(node, node.add(ir::Concat{axis}, parts), 0, kFirstPart);
}

Results where(NodeView& node) {
  return codes_at(node, node.apply(kSelect, {node.input(0), values_at(node, 1), values_at(node, 4)}), 7, 1);
}

}  // namespace

OperatorTable qlinear_operators() {
  return {
      {"com.microsoft.DequantizeLinear", std::bind_front(import_as, "DequantizeLinear")},
      {"com.microsoft.QLinearAdd", binary(kAdd)},
      {"com.microsoft.QLinearAveragePool", unary(average_pool)},
      {"com.microsoft.QLinearConcat", concat},
      {"com.microsoft.QLinearConv", conv},
      {"com.microsoft.QLinearGlobalAveragePool", unary(global_average_pool)},
      {"com.microsoft.QLinearLeakyRelu", unary(leaky_relu)},
      {"com.microsoft.QLinearMul", binary(kMul)},
      {"com.microsoft.QLinearSigmoid", unary(sigmoid)},
      {"com.microsoft.QLinearSoftmax", unary(softmax)},
      {"com.microsoft.QLinearWhere", where},
      {"com.microsoft.QuantizeLinear", std::bind_front(import_as, "QuantizeLinear")},
  };
}

}  // namespace tilefuse::frontend::microsoft
