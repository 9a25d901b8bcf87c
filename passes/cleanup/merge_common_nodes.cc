#include <unordered_set>
#include <vector>

#include "ir/graph/folding.h"
#include "passes/passes.h"
#include "support/hash.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Value;

// Both a hash and an equality, for a set of constants.
struct ByContents {
  size_t operator()(const Value* value) const { return hash_text(value->constant()->dense_bytes().text()); }
  bool operator()(const Value* a, const Value* b) const {
    return a->type() == b->type() &&
           a->constant()->dense_bytes().text() == b->constant()->dense_bytes().text();
  }
};

// The same for a set of nodes.
struct ByWork {
  size_t operator()(const Node* node) const {
    uint64_t hash = hash_combine(node->op().kind(), hash_of(node->op().attributes()));
    for (const Value* input : node->inputs()) hash = hash_combine(hash, input->number());
    return hash;
  }
  bool operator()(const Node* a, const Node* b) const {
    return a->inputs() == b->inputs() && a->op() == b->op();
  }
};

// Large constants are not worth comparing here: the plan stores equal weights once anyway.
bool merge_small_constants(ir::Graph& graph, const std::vector<Node*>& nodes) {
  bool changed = false;
  std::vector<bool> is_kept(graph.value_count());
  std::unordered_set<Value*, ByContents, ByContents> kept;
  for (const Node* node : nodes) {
    for (Value* input : node->inputs()) {
      if (!input->constant() || is_kept[input->number()] ||
          input->constant()->count() > ir::kMaxTrackedElements)
        continue;
      Value* first = *kept.insert(input).first;
      is_kept[first->number()] = true;
      changed |= first != input;
      graph.replace(input, first);
    }
  }
  return changed;
}

}  // namespace

// A node's twin may be anywhere, so this looks at the whole graph, and not only at the worklist.
bool merge_common_nodes(PassContext& context) {
  ir::Graph& graph = context.graph;
  const std::vector<Node*> nodes = graph.sorted_nodes();
  bool changed = merge_small_constants(graph, nodes);
  std::unordered_set<Node*, ByWork, ByWork> kept(nodes.size());
  for (Node* node : nodes) {
    Node* twin = node->bodies.empty() ? *kept.insert(node).first : node;
    if (twin == node) continue;
    twin->origins.merge(node->origins);
    for (size_t i = 0; i < node->outputs().size(); ++i) graph.replace(node->outputs()[i], twin->outputs()[i]);
    changed = true;
  }
  return changed;
}

}  // namespace tilefuse::passes
