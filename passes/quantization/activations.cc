#include "passes/quantization/activations.h"

#include <fmt/format.h>

#include "passes/quantization/quantized_operand.h"

namespace tilefuse::passes {
namespace {

using ir::Node;

void set_activations(ir::Graph& graph, const Node& node, ElementType type) {
  MatMulNode matmul = MatMulNode::of(node);
  matmul.op.int8_activations = type == ElementType::kInt8;
  matmul.op.bfloat16_activations = type == ElementType::kBfloat16;
  graph.replace(node.output(), matmul.add_to(graph, node.origins));
}

// Each gives nothing where the matmul can round its activations.
std::string int8_obstacle(const ir::MatMul& op, std::span<const ir::Type> inputs) {
  if (op.rounding_block(inputs) > 0 || op.is_integer_product(inputs)) return {};
  if (op.a.has_scale && !op.b.has_scale) return "its quantized operand is on the left";
  return ir::has_integer_products(inputs[1].element)
             ? "its blocks along K are no multiple of 8, or its zero points are not codes"
             : fmt::format("its weight is {}, not integers or FP4", inputs[1].element);
}

std::string bfloat16_obstacle(const MatMulNode& matmul, std::span<const ir::Type> inputs) {
  const auto& [encoding, parts] = matmul.b;
  if (!matmul.op.rounds_to_bfloat16(inputs)) {
    return fmt::format("it multiplies {} by {}, not float32 by bfloat16",
                       matmul.op.product_type(inputs[0].element), inputs[1].element);
  }
  if (!parts.codes->constant()) return "its right operand is not a constant";
  const bool is_only_widened = encoding.parameter_count() == 1 && encoding.rounded == ElementType::kFloat32 &&
                               parts.scale->scalar() == 1;
  return !encoding.has_scale || is_only_widened ? "" : "its weight has a scale";
}

}  // namespace

void choose_activations(ir::Graph& model, ElementType type, Exclusions excluded) {
  for (ir::Graph* graph : graphs_in(model)) {
    for (const Node* node : graph->sorted_nodes()) {
      if (node->op().as<ir::MatMul>() && !is_excluded(*node, excluded)) set_activations(*graph, *node, type);
    }
  }
}

void settle_activations(ir::Graph& graph, ir::Remarks& remarks) {
  for (const Node* node : graph.sorted_nodes()) {
    const auto* op = node->op().as<ir::MatMul>();
    if (!op || !(op->int8_activations || op->bfloat16_activations)) continue;
    const ir::Types types = ir::types_of(node->inputs());
    const std::string obstacle =
        op->int8_activations ? int8_obstacle(*op, types) : bfloat16_obstacle(MatMulNode::of(*node), types);
    // Nobody expects a product of two activations to be rounded.
    if (op->a.has_scale || op->b.has_scale || node->input(1)->constant() || obstacle.empty())
      remarks.record(op->int8_activations ? "int8 activations" : "bfloat16 activations", node->origins,
                     obstacle);
    if (!obstacle.empty()) set_activations(graph, *node, ElementType::kFloat32);
  }
}

}  // namespace tilefuse::passes
