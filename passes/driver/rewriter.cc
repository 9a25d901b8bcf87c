#include "passes/driver/rewriter.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

#include "ir/ops/elementwise.h"

namespace tilefuse::passes {

std::string needed_elsewhere(const ir::Value& value, std::span<ir::Node* const> readers) {
  const auto subject = [&] { return "the result of " + ir::describe(value.producer()->origins); };
  if (value.is_graph_output()) return subject() + " is an output of the model";
  for (const ir::Use& use : value.uses()) {
    if (!std::ranges::contains(readers, use.node)) {
      return fmt::format("{} is also read by {}", subject(), ir::describe(use.node->origins));
    }
  }
  return "";
}

Match::Match(ir::Graph& graph, Captures captures)
    : graph_(graph), captures_(std::move(captures)), nodes_(captures_.nodes()) {
  for (const ir::Node* node : nodes_) origins_.merge(node->origins);
}

ir::Value* Match::add(const ir::Op& op, const ir::Values& inputs) {
  return added_.emplace_back(graph_.add(op, inputs, origins_));
}

ir::Value* Match::apply(ir::Function function, const ir::Values& inputs) {
  return add(ir::Elementwise{function}, inputs);
}

ir::Value* Match::decline(std::string obstacle) {
  obstacle_ = std::move(obstacle);
  return nullptr;
}

ir::Value* Match::rewrite(const Rule& rule) {
  if (!rule.fusion.empty()) {
    for (const ir::Node* inner : std::span(nodes_).first(nodes_.size() - 1)) {
      if (std::string reason = needed_elsewhere(*inner->output(), nodes_); !reason.empty())
        return decline(reason);
    }
  }
  ir::Checks& checks = graph_.signature().checks;
  const size_t checks_before = checks.all().size();
  ir::Value* replacement = rule.rewrite(*this);
  if (replacement && replacement->type() == root()->type()) return replacement;

  if (replacement)
    decline(fmt::format("it would turn the result from {} into {}", root()->type(), replacement->type()));
  for (ir::Value* value : added_) graph_.erase_if_unused(value);
  checks.truncate(checks_before);
  return nullptr;
}

bool apply_rules(PassContext& context, std::span<const Rule> rules) {
  auto& [graph, remarks, worklist] = context;
  std::unordered_map<ir::OpKind, std::vector<const Rule*>> rules_by_root;
  bool changed = false;
  for (const ir::Node* node : worklist) {
    const auto [candidates, is_new] = rules_by_root.try_emplace(node->op().kind());
    for (const Rule& rule : is_new ? rules : std::span<const Rule>()) {
      if (rule.pattern.may_end_in(node->op().kind())) candidates->second.push_back(&rule);
    }
    for (const Rule* rule : candidates->second) {
      if (node->is_erased()) break;
      Captures captures = Captures::match(rule->pattern, node->output());
      if (!captures) continue;
      Match match(graph, std::move(captures));
      ir::Value* replacement = match.rewrite(*rule);
      if (!rule->fusion.empty()) remarks.record(rule->fusion, match.origins(), match.obstacle());
      if (!replacement) continue;
      graph.replace(node->output(), replacement);
      changed = true;
    }
  }
  return changed;
}

}  // namespace tilefuse::passes
