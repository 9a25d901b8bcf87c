#include "ir/verifier.h"

#include <unordered_map>
#include <unordered_set>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ir {

void verify(const Graph& graph) {
  std::unordered_set<const Value*> defined(graph.inputs().begin(), graph.inputs().end());
  const auto is_defined = [&](const Value* value) { return value->constant() || defined.contains(value); };
  std::unordered_map<const Value*, size_t> reads;
  Checks unused_checks;

  const std::vector<Node*> nodes = graph.sorted_nodes();
  for (const Node* node : nodes) {
    const auto expect = [&](bool condition, std::string_view fault) {
      if (!condition) fail(ErrorKind::kInternal, "{} of {} {}", node->op(), describe(node->origins), fault);
    };
    expect(!node->is_erased(), "is erased, but still needed");
    for (const Value* input : node->inputs()) {
      expect(is_defined(input), "reads a value that is undefined or depends on it");
      ++reads[input];
    }
    const Types types = node->op().infer(types_of(node->inputs()), node->origins, unused_checks);
    expect(types == types_of(node->outputs()), "has outputs that its shape rule does not give");
    defined.insert(node->outputs().begin(), node->outputs().end());
  }

  for (const Node* node : nodes) {
    for (const Value* input : node->inputs()) {
      if (input->uses().size() == reads[input]) continue;
      fail(ErrorKind::kInternal, "a {} lists {} uses, but has {}", input->type(), input->uses().size(),
           reads[input]);
    }
  }
  for (size_t i = 0; i < graph.outputs().size(); ++i) {
    const Value* output = graph.outputs()[i];
    const Port& port = graph.signature().outputs[i];
    if (!is_defined(output) || !output->is_graph_output() || output->type() != port.type) {
      fail(ErrorKind::kInternal, "output {} is undefined, or no longer {}", quote(port.name), port.type);
    }
  }
}

}  // namespace tilefuse::ir
