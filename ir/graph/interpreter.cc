#include "ir/graph/interpreter.h"

#include <ranges>
#include <unordered_map>

#include "ir/graph/order.h"
#include "ir/ops/collective.h"
#include "ir/ops/control.h"
#include "ir/ops/random.h"
#include "support/error.h"

namespace tilefuse::ir {
namespace {

// Binds more symbols, and counts them in `bound`.
std::vector<Tensor> run_control_node(const Node& node, std::span<const TensorView> inputs,
                                     const Signature& signature, std::span<int64_t> symbols, size_t& bound,
                                     const RandomState& random) {
  std::vector<Tensor> dense;
  for (const TensorView& input : inputs)
    dense.push_back(Tensor::from_bytes(input.type, input.shape, Tensor{input}.dense_bytes()));
  int64_t turn = 0;
  const auto call = [&](size_t body, std::span<const TensorView> arguments, const Allocate& allocate) {
    const std::vector<Tensor> outputs =
        interpret(node.bodies[body], arguments, random.for_body(node.op(), turn++));
    std::vector<TensorView> targets(outputs.begin(), outputs.end());
    allocate(targets);
    for (const auto [from, to] : std::views::zip(outputs, targets)) copy_elements(from, to);
  };
  std::vector<Tensor> results;
  const auto allocate = [&](std::span<TensorView> tensors) {
    bound = signature.bind_results(types_of(node.outputs()), tensors, symbols, bound);
    for (TensorView& tensor : tensors)
      tensor = results.emplace_back(Tensor::allocate(tensor.type, tensor.shape));
  };
  run_control(node.op(),
              {std::vector<TensorView>(dense.begin(), dense.end()), symbols.first(bound), call, allocate});
  return results;
}

}  // namespace

std::vector<Tensor> evaluate_node(const Node& node, std::span<const TensorView> inputs, Bindings symbols) {
  std::vector<Tensor> outputs;
  for (const Value* output : node.outputs()) {
    outputs.push_back(Tensor::allocate(output->element(), evaluate(output->shape(), symbols)));
  }
  node.op().evaluate({inputs, std::vector<TensorView>(outputs.begin(), outputs.end()), symbols});
  return outputs;
}

std::vector<Tensor> interpret(const Graph& graph, std::span<const TensorView> inputs,
                              const RandomState& random, const GatherRanks& gather_ranks) {
  std::vector<int64_t> symbols(graph.signature().symbols.size());
  size_t bound = graph.signature().bind(inputs, symbols);

  std::unordered_map<const Value*, Tensor> live;
  std::unordered_map<const Value*, size_t> reads;
  const auto tensor_of = [&](const Value* value) -> const Tensor& {
    return value->constant() ? *value->constant() : live.at(value);
  };
  for (size_t i = 0; i < inputs.size(); ++i) live[graph.inputs()[i]] = {inputs[i], nullptr};

  for (const Node* node : execution_order(graph)) {
    std::vector<TensorView> operands;
    for (const Value* input : node->inputs()) operands.push_back(tensor_of(input));
    if (node->op().as<Random>()) operands.push_back(random.as_operand());
    Tensor combined;
    if (const auto* reduce = node->op().as<AllReduce>(); reduce && gather_ranks) {
      const std::vector<Tensor> parts = gather_ranks(*node, operands[0]);
      operands[0] = combined = reduce->combine(std::vector<TensorView>(parts.begin(), parts.end()));
    }
    std::vector<Tensor> results = with_context(
        [&] { return describe(node->origins); },
        [&] {
          return is_control(node->op())
                     ? run_control_node(*node, operands, graph.signature(), symbols, bound, random)
                     : evaluate_node(*node, operands, symbols);
        });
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
