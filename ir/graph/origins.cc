#include "ir/graph/origins.h"

#include <fmt/format.h>

#include <unordered_set>

#include "support/shared_dag.h"
#include "support/text.h"

namespace tilefuse::ir {

// Either names, or two parts one after the other.
struct Origins::Part : DagNode<Part> {
  std::vector<std::string> names;
  std::shared_ptr<const Part> front;
  std::shared_ptr<const Part> back;
};

Origins::Origins(std::vector<std::string> names) {
  if (!names.empty()) root_ = std::make_shared<const Part>(Part{.names = std::move(names)});
}

void Origins::merge(const Origins& more) {
  if (!root_) root_ = more.root_;
  if (more.root_ && more.root_ != root_)
    root_.reset(new Part{.front = root_, .back = more.root_}, free_dag_node<Part>);
}

std::vector<std::string> Origins::names() const {
  if (!root_ || !root_->front) return root_ ? root_->names : std::vector<std::string>();
  std::vector<std::string> names;
  std::unordered_set<std::string_view> seen_names;
  std::unordered_set<const Part*> seen_parts;
  for (std::vector pending{root_.get()}; !pending.empty();) {
    const Part* part = pending.back();
    pending.pop_back();
    if (!seen_parts.insert(part).second) continue;
    if (part->front) pending.insert(pending.end(), {part->back.get(), part->front.get()});
    for (const std::string& name : part->names) {
      if (seen_names.insert(name).second) names.push_back(name);
    }
  }
  return names;
}

std::string describe(const Origins& origins) {
  const std::vector<std::string> names = origins.names();
  if (names.empty()) return "a node";
  return fmt::format("node{} {}", names.size() > 1 ? "s" : "", quote_list(names, 4));
}

}  // namespace tilefuse::ir
