#include "passes/quantization/activations.h"
#include <fmt/format.h>

#include "passes/quantization/quantized_operand.h"

namespace tilefuse::passes {
namespace {

using ir::Node;

void set_activations(ir::Graph& graph, const Node& node, bool int8) {
  MatMulNode matmul = MatMulNode::of(node);
  matmul.op.int8_activations = int8;
  graph.replace(node.output(), matmul.add_to(graph, node.origins));
}

}  // namespace

void choose_activations(ir::Graph& model, bool int8, Exclusions excluded) {
  for (ir::Graph* graph : graphs_in(model)) {
    for (const Node* node : graph->sorted_nodes()) {
      if (node->op().as<ir::MatMul>() && !is_excluded(*node, excluded)) set_activations(*graph, *node, int8);
    }
  }
}

void settle_activations(ir::Graph& graph, ir::Remarks& remarks) {
  constexpr std::string_view kFusion = "int8 activations";
  for (const Node* node : graph.sorted_nodes()) {
    const auto* op = node->op().as<ir::MatMul>();
    if (!op || !op->int8_activations) continue;
    const ir::Types types = ir::types_of(node->inputs());
    if (op->rounding_block(types) > 0 || op->is_integer_product(types)) {
      remarks.record(kFusion, node->origins);
      continue;
    }
    if (op->a.has_scale && !op->b.has_scale) {
      remarks.record(kFusion, node->origins, "its quantized operand is on the left");
    } else if (op->b.has_scale || node->input(1)->constant()) {
      remarks.record(kFusion, node->origins,
                     ir::has_integer_products(types[1].element)
                         ? "its blocks along K are no multiple of 8, or its zero points are not codes"
                         : fmt::format("its weight is {}, not integers or FP4", types[1].element));
    }
    set_activations(graph, *node, false);
  }
}

}  // namespace tilefuse::passes
