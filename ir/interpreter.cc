#include "ir/interpreter.h"

#include <unordered_map>

#include "ir/ops/collective.h"
#include "ir/order.h"
#include "support/error.h"

namespace tilefuse::ir {

std::vector<Tensor> evaluate_node(const Node& node, std::span<const TensorView> inputs, Bindings symbols) {
  std::vector<Tensor> outputs;
  for (const Value* output : node.outputs()) {
    outputs.push_back(Tensor::allocate(output->element(), evaluate(output->shape(), symbols)));
  }
  node.op().evaluate({inputs, std::vector<TensorView>(outputs.begin(), outputs.end()), symbols});
  return outputs;
}

std::vector<Tensor> interpret(const Graph& graph, std::span<const TensorView> inputs,
                              const GatherRanks& gather_ranks) {
  std::vector<int64_t> symbols(graph.signature().symbols.size());
  graph.signature().bind(inputs, symbols);

  std::unordered_map<const Value*, Tensor> live;
  std::unordered_map<const Value*, size_t> reads;
  const auto tensor_of = [&](const Value* value) -> const Tensor& {
    return value->constant() ? *value->constant() : live.at(value);
  };
  for (size_t i = 0; i < inputs.size(); ++i) live[graph.inputs()[i]] = {inputs[i], nullptr};

  for (const Node* node : execution_order(graph)) {
    std::vector<TensorView> operands;
    for (const Value* input : node->inputs()) operands.push_back(tensor_of(input));
    Tensor combined;
    if (const auto* reduce = node->op().as<AllReduce>(); reduce && gather_ranks) {
      const std::vector<Tensor> parts = gather_ranks(*node, operands[0]);
      operands[0] = combined = reduce->combine(std::vector<TensorView>(parts.begin(), parts.end()));
    }
    std::vector<Tensor> results = with_context([&] { return describe(node->origins); },
                                               [&] { return evaluate_node(*node, operands, symbols); });
    for (size_t i = 0; i < results.size(); ++i) live[node->outputs()[i]] = std::move(results[i]);
    for (const Value* input : node->inputs()) {
      if (++reads[input] == input->uses().size() && !input->is_graph_output()) live.erase(input);
    }
  }

  // Copies, since an output may be a constant, an input or another output.
  std::vector<Tensor> outputs;
  for (const Value* output : graph.outputs()) outputs.push_back(tensor_of(output).cast(output->element()));
  return outputs;
}

}  // namespace tilefuse::ir
