#include <algorithm>
#include <ranges>

#include "ir/ops/paged_attention.h"
#include "ir/ops/rotary.h"
#include "ir/ops/views.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

using ir::Node;
using ir::Value;
using enum ir::PagedAttention::Input;

// A Rotary whose angles vary only by token, and the views that lead from it to an attention.
struct Turn {
  const Node* rotary;
  std::vector<const Node*> views;  // From the last to the first.

  Value* without_rotary(ir::Graph& graph) const {
    Value* value = rotary->input(0);
    for (const Node* view : std::views::reverse(views)) value = graph.add(view->op(), {value}, view->origins);
    return value;
  }
  bool is_like(const Turn& other) const {
    return rotary->op() == other.rotary->op() && rotary->input(1) == other.rotary->input(1) &&
           rotary->input(2) == other.rotary->input(2);
  }
};

// The axis of a view's input that becomes this axis of its result, if the view leaves that and the last
// whole.
std::optional<size_t> source_axis(const Node& view, size_t axis) {
  const std::span<const ir::Size> from = view.input(0)->shape();
  const std::span<const ir::Size> to = view.output()->shape();
  if (const auto* transpose = view.op().as<ir::Transpose>()) {
    if (transpose->permutation.back() + 1 != std::ssize(from)) return std::nullopt;
    return transpose->permutation[axis];
  }
  if (!view.op().as<ir::Reshape>() || from.empty() || from.back() != to.back()) return std::nullopt;
  for (size_t own = 0; own + 1 < from.size(); ++own) {
    if (from[own] == to[axis] && ir::product(from.first(own)) == ir::product(to.first(axis))) return own;
  }
  return std::nullopt;
}

bool varies_only_by_token(const Value& angles, const ir::Shape& rows, size_t token_axis) {
  if (angles.element() != ElementType::kFloat32 || !angles.shape().back().constant()) return false;
  ir::Shape wanted(rows.size(), 1);
  wanted[token_axis] = rows[token_axis];
  wanted.back() = angles.shape().back();
  ir::Shape own = angles.shape();
  own.insert(own.begin(), wanted.size() - own.size(), 1);
  return own == wanted;
}

std::optional<Turn> turn_before(const Value* value) {
  Turn turn{};
  for (std::optional<size_t> token_axis = 0; token_axis && value->sole_consumer() && value->producer();) {
    const Node* node = value->producer();
    if (node->op().as<ir::Rotary>()) {
      turn.rotary = node;
      const bool suits = node->input(0)->type() == value->type() &&
                         varies_only_by_token(*node->input(1), value->shape(), *token_axis) &&
                         node->input(2)->type() == node->input(1)->type();
      return suits ? std::optional(turn) : std::nullopt;
    }
    if (!node->op().is_view()) break;
    token_axis = source_axis(*node, *token_axis);
    turn.views.push_back(node);
    value = node->input(0);
  }
  return std::nullopt;
}

bool fuse(ir::Graph& graph, const Node& node, ir::Remarks& remarks) {
  const auto* attention = node.op().as<ir::PagedAttention>();
  if (!attention || attention->has_rotary || node.input(kQueries) == node.input(kKeys)) return false;
  const std::optional<Turn> queries = turn_before(node.input(kQueries));
  const std::optional<Turn> keys = turn_before(node.input(kKeys));
  if (!queries || !keys || !queries->is_like(*keys)) return false;

  ir::PagedAttention fused = *attention;
  fused.has_rotary = true;
  fused.is_interleaved = queries->rotary->op().as<ir::Rotary>()->interleaved;
  ir::Values inputs = node.inputs();
  inputs[kQueries] = queries->without_rotary(graph);
  inputs[kKeys] = keys->without_rotary(graph);
  for (Value* angles : queries->rotary->inputs() | std::views::drop(1))
    inputs.push_back(
        graph.add(ir::Reshape{{inputs[kQueries]->shape()[0], angles->shape().back()}}, {angles}));
  ir::Origins origins = node.origins;
  origins.merge(queries->rotary->origins);
  origins.merge(keys->rotary->origins);
  remarks.record("RoPE in attention", origins);
  graph.replace(node.output(), graph.add(fused, inputs, origins));
  return true;
}

}  // namespace

bool fuse_rotary_into_attention(PassContext& context) {
  bool changed = false;
  for (const Node* node : context.worklist) {
    if (!node->is_erased()) changed |= fuse(context.graph, *node, context.remarks);
  }
  return changed;
}

}  // namespace tilefuse::passes
