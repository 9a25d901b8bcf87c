#include "passes/paging/paged_graph.h"

#include <unordered_set>

#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/quantized.h"

namespace tilefuse::passes {

using enum ir::paged::Index;

PagedGraph::PagedGraph() {
  for (size_t which = 0; which < ir::paged::kUsualIndexCount; ++which)
    add_index(static_cast<ir::paged::Index>(which));
}

ir::Size PagedGraph::symbol(std::string_view name) {
  const auto [entry, is_new] = symbols_.try_emplace(std::string(name));
  if (is_new) entry->second = signature().add_symbol(entry->first);
  return entry->second;
}

ir::Value* PagedGraph::add_state(StateInfo state, ir::Type type) {
  return add_input(states_.emplace_back(std::move(state)).input, std::move(type));
}

void PagedGraph::add_index(ir::paged::Index which) {
  const bool is_table = which == kTables || which == kWindowTables || which == kSourceTables;
  const ir::Shape shape =
      is_table ? ir::Shape{symbol("sequences"),
                           symbol(which == kSourceTables ? "source_table_width" : "table_width")}
               : ir::Shape{which == kLogitRows ? wanted_logits() : tokens()};
  indices_[which] = add_input(std::string(ir::paged::kIndexNames[which]), {ElementType::kInt64, shape});
}

ir::Value* PagedGraph::cast(ir::Value* value, ElementType type) {
  return value->element() == type ? value : add(ir::Elementwise{ir::Function::kCast, type}, {value});
}

int64_t PagedGraph::vocabulary() {
  std::optional<int64_t> fewest;
  std::unordered_set<const ir::Value*> tokens{index(kTokens)};
  for (const ir::Node* node : sorted_nodes()) {
    const ir::Op& op = node->op();
    const auto* elementwise = op.as<ir::Elementwise>();
    const bool passes_on = op.is_view() || (elementwise && elementwise->function == ir::Function::kCast);
    if (passes_on && tokens.contains(node->input(0))) tokens.insert(node->output());
    const auto* gather = op.as<ir::Gather>();
    if ((!gather && !op.as<ir::Lookup>()) || !tokens.contains(node->input(1))) continue;
    const std::optional<int64_t> rows = node->input(0)->shape()[gather ? gather->axis : 1].constant();
    if (rows && (!fewest || rows < fewest)) fewest = rows;
  }
  return std::clamp<int64_t>(fewest.value_or(outputs().front()->shape()[1].constant_term()), 1, INT32_MAX);
}

}  // namespace tilefuse::passes
