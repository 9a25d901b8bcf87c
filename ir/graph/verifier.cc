#include "ir/graph/verifier.h"

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ir {

void verify(const Graph& graph) {
  std::vector<bool> defined(graph.value_count());
  const auto define = [&](const Values& values) {
    for (const Value* value : values) defined[value->number()] = true;
  };
  define(graph.inputs());
  const auto is_defined = [&](const Value* value) { return value->constant() || defined[value->number()]; };
  // For each value that is read, how many of its listed uses have not been seen.
  std::vector<std::optional<int64_t>> unseen_uses(graph.value_count());
  Checks unused_checks;

  for (const Node* node : graph.sorted_nodes()) {
    const auto expect = [&](bool condition, std::string_view fault) {
      if (!condition) fail(ErrorKind::kInternal, "{} of {} {}", node->op(), describe(node->origins), fault);
    };
    expect(!node->is_erased(), "is erased, but still needed");
    for (const Value* input : node->inputs()) {
      expect(is_defined(input), "reads a value that is undefined or depends on it");
      std::optional<int64_t>& unseen = unseen_uses[input->number()];
      unseen = unseen.value_or(std::ssize(input->uses())) - 1;
    }
    const Types types = node->op().infer(types_of(node->inputs()), node->origins, unused_checks);
    expect(types == types_of(node->outputs()), "has outputs that its shape rule does not give");
    define(node->outputs());
  }

  for (const std::optional<int64_t> unseen : unseen_uses) {
    if (unseen.value_or(0) != 0)
      fail(ErrorKind::kInternal, "a value lists {} more uses than it has", *unseen);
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
