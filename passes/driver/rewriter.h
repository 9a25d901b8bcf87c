#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "passes/driver/pass.h"
#include "passes/driver/pattern.h"

namespace tilefuse::passes {

struct Rule;

// One place where a rule's pattern matched, and the means to build what replaces it.
class Match {
 public:
  Match(ir::Graph& graph, Captures captures);

  ir::Value* operator[](const Pattern& part) const { return captures_[part]; }
  ir::Value* root() const { return nodes_.back()->output(); }

  // New nodes take the names of all the matched ones.
  ir::Value* add(const ir::Op& op, const ir::Values& inputs);
  // The op of a node outside the pattern, with that node's names too.
  ir::Value* add_in_place_of(const ir::Node& node, const ir::Values& inputs) {
    origins_.merge(node.origins);
    return add(node.op(), inputs);
  }
  ir::Value* apply(ir::Function function, const ir::Values& inputs);
  ir::Value* constant(const ir::Tensor& tensor) { return graph_.add_constant(tensor); }

  // For a rule to return when a closer look shows that it does not apply.
  ir::Value* decline(std::string obstacle);

  // For the driver: the rule's replacement if it is legal, or else null and the graph as it was.
  ir::Value* rewrite(const Rule& rule);
  const ir::Origins& origins() const { return origins_; }
  const std::string& obstacle() const { return obstacle_; }

 private:
  ir::Graph& graph_;
  Captures captures_;
  std::vector<ir::Node*> nodes_;
  ir::Origins origins_;
  ir::Values added_;
  std::string obstacle_;
};

struct Rule {
  Pattern pattern;
  // Gives the value that replaces the pattern's root, or declines.
  std::function<ir::Value*(Match&)> rewrite;
  // A fusion has a name, under which `--explain` reports it, and applies only where nothing else needs
  // the values inside the pattern. A rule without one is a clean-up, and may leave them behind.
  std::string_view fusion;
};

// Applies the first rule that fits at each node of the worklist. A replacement must keep the root's type.
bool apply_rules(PassContext& context, std::span<const Rule> rules);

// Why `value` has to exist on its own although `readers` could absorb it; empty if it need not.
std::string needed_elsewhere(const ir::Value& value, std::span<ir::Node* const> readers);

}  // namespace tilefuse::passes
