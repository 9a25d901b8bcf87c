#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "ir/folding.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

// Large constants are not worth comparing here: the plan stores equal weights once anyway.
bool merge_small_constants(ir::Graph& graph, const std::vector<ir::Node*>& nodes) {
  bool changed = false;
  std::map<std::tuple<ElementType, ir::Shape, std::string>, ir::Value*> seen;
  for (const ir::Node* node : nodes) {
    for (ir::Value* input : node->inputs()) {
      const ir::Tensor* tensor = input->constant();
      if (!tensor || tensor->count() > ir::kMaxTrackedElements) continue;
      const std::string bytes(tensor->dense_bytes().text());
      ir::Value* first = seen.try_emplace({tensor->type, input->shape(), bytes}, input).first->second;
      changed |= first != input;
      graph.replace(input, first);
    }
  }
  return changed;
}

}  // namespace

bool merge_common_nodes(ir::Graph& graph, ir::Remarks& /*remarks*/) {
  const std::vector<ir::Node*> nodes = graph.sorted_nodes();
  bool changed = merge_small_constants(graph, nodes);

  // The printed op only narrows the search, since it rounds floats.
  std::map<std::pair<ir::Values, std::string>, std::vector<ir::Node*>> seen;
  for (ir::Node* node : nodes) {
    if (!node->bodies.empty()) continue;
    std::vector<ir::Node*>& alike = seen[{node->inputs(), format_as(node->op())}];
    const auto twin = std::ranges::find(alike, node->op(), &ir::Node::op);
    if (twin == alike.end()) {
      alike.push_back(node);
      continue;
    }
    ir::merge_origins((*twin)->origins, node->origins);
    for (size_t i = 0; i < node->outputs().size(); ++i)
      graph.replace(node->outputs()[i], (*twin)->outputs()[i]);
    changed = true;
  }
  return changed;
}

}  // namespace tilefuse::passes
