#include "passes/driver/pass_manager.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "ir/graph/verifier.h"

namespace tilefuse::passes {
namespace {

// No rule looks further up from its root than this many nodes.
constexpr uint8_t kReach = 16;

// The nodes that have changed since a revision, and those whose rules can reach one.
std::vector<ir::Node*> worklist_since(ir::Graph& graph, uint64_t revision) {
  if (revision == 0) return graph.sorted_nodes();
  std::vector<ir::Node*> worklist;
  std::vector<uint8_t> reach(graph.value_count());
  for (ir::Node* node : graph.sorted_nodes()) {
    int left = node->revision() > revision ? kReach + 1 : 0;
    for (const ir::Value* input : node->inputs()) left = std::max(left, reach[input->number()] - 1);
    for (const ir::Value* output : node->outputs()) reach[output->number()] = left;
    if (left > 0) worklist.push_back(node);
  }
  return worklist;
}

}  // namespace

void PassManager::stage(std::string_view name, ir::Graph& graph,
                        const std::function<void(ir::Graph&)>& body) {
  for (ir::Node* control : graph.controls()) {
    for (ir::Graph& nested : control->bodies) stage(name, nested, body);
  }
  stage_ = name;
  body(graph);
  timed(name, graph, [&] {
    if (start("verify", graph)) ir::verify(graph);
  });
}

void PassManager::run(ir::Graph& graph, std::initializer_list<Pass> passes) {
  for (bool changed = true; std::exchange(changed, false);) {
    for (const Pass& pass : passes) {
      const std::optional<uint64_t> last = start(pass.name, graph);
      if (!last) continue;
      timed(pass.name, graph, [&] {
        PassContext context{graph, remarks_, worklist_since(graph, *last)};
        changed |= pass.run(context);
      });
      if (verify_ == Verify::kEachPass) ir::verify(graph);
    }
  }
}

void PassManager::step(std::string_view name, ir::Graph& graph, const std::function<void()>& work) {
  timed(name, graph, work);
  if (verify_ == Verify::kEachPass) ir::verify(graph);
}

void PassManager::whole_stage(std::string_view name, const ir::Graph& graph,
                              const std::function<void()>& work) {
  stage_ = name;
  timed(name, graph, work);
}

std::optional<uint64_t> PassManager::start(std::string_view pass, const ir::Graph& graph) {
  const uint64_t last = std::exchange(revisions_seen_[{graph.identity(), pass}], graph.revision());
  return last == graph.revision() ? std::nullopt : std::optional(last);
}

void PassManager::timed(std::string_view name, const ir::Graph& graph, const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  if (observer_) observer_({stage_, name, elapsed.count(), graph});
}

}  // namespace tilefuse::passes
