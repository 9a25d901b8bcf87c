// Linear attention and the causal convolution before it. Each carries a state of a fixed size from run to
// run.
#include "ir/ops/linear_attention.h"

#include "frontend/operators/common/attention_heads.h"
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Shape;
using ir::Size;
using ir::Value;
using ir::Values;
using enum ir::Function;

// The input at `position`, or zeros if it is omitted.
Value* past_state(NodeView& node, size_t position, const Shape& shape) {
  Value* given = node.optional_input(position);
  if (!given) return node.add(ir::Broadcast{shape}, {node.scalar(0, node.input(0))});
  require_shape(node, given, "past state", shape);
  return node.reshape(given, shape);
}

Results causal_conv(NodeView& node) {
  const ElementType type = node.input(0)->element();
  node.widen_half_inputs();
  Value* x = node.input(0);
  Value* weight = node.input(1);
  require_rank(x, "input", 3);
  require_rank(weight, "weight", 3);
  const int64_t channels = require_constant(weight->shape()[0], "number of channels");
  const Size history = weight->shape()[2] - 1;
  node.require_at_most(0, history, "its window is empty");
  require_shape(node, weight, "weight", {x->shape()[1], 1, weight->shape()[2]});

  Value* all = node.add(ir::Concat{2}, {past_state(node, 3, {x->shape()[0], x->shape()[1], history}), x});
  Value* y = spell(node, "Conv", {all, weight, node.optional_input(2)}, {{"group", channels}});
  if (choice<bool>(node, "activation", "none", {{"none", false}, {"silu", true}, {"swish", true}}))
    y = node.apply(kSilu, {y});
  return Values{node.cast(y, type), node.cast(node.add(ir::Slice{2, x->shape()[2], history}, {all}), type)};
}

struct UpdateRule {
  bool is_gated;  // The state decays before each token.
  bool is_delta;  // A token writes only a share of the difference from what its key recalls.
};

// Halves are computed in float32, so that rounding does not build up in the state.
Results linear_attention(NodeView& node) {
  enum Input : size_t { kQuery, kKey, kValue, kPast, kDecay, kBeta };
  const ElementType type = node.input(kQuery)->element();
  const ElementType state_type = node.optional_input(kPast) ? node.input(kPast)->element() : type;
  node.widen_half_inputs();
  require_floats(node.input(kQuery), "queries");
  const auto rule = choice<UpdateRule>(node, "update_rule", "gated_delta",
                                       {{"linear", {false, false}},
                                        {"gated", {true, false}},
                                        {"delta", {false, true}},
                                        {"gated_delta", {true, true}}});
  if (rule.is_gated == !node.optional_input(kDecay) || rule.is_delta == !node.optional_input(kBeta))
    fail(ErrorKind::kInvalidModel,
         "a decay goes with just the gated rules, and a beta with just the delta rules");
  node.integer("chunk_size", 0);  // A hint, which changes no result.

  const auto width_of = [&](Input position) {
    require_rank(node.input(position), fmt::format("input {}", size_t{position}), 3);
    return node.input(position)->shape()[2];
  };
  const std::string_view uneven = "its heads do not divide its inputs";
  const int64_t heads = extent_attribute(node, "kv_num_heads");
  const int64_t query_heads = extent_attribute(node, "q_num_heads");
  const Size group = divided(node, query_heads, heads, "its query heads are no multiple of its key heads");
  const Size keys = divided(node, width_of(kQuery), query_heads, uneven);
  const Size values = divided(node, width_of(kValue), heads, uneven);
  const Size batch = node.input(kQuery)->shape()[0];
  const Size tokens = node.input(kQuery)->shape()[1];
  const auto by_head = [&](Input position, std::string_view role, const Shape& parts) {
    require_shape(node, node.input(position), role, {batch, tokens, ir::product(parts)});
    return node.reshape(node.input(position), joined({batch, tokens}, parts));
  };

  Value* queries = by_head(kQuery, "query", {heads, group, keys});
  const float scale = node.real("scale", 0);
  Value* factor = scale == 0 ? inverse_root(node, keys, queries->element()) : node.scalar(scale, queries);
  const Shape each_key{batch, tokens, heads, keys};
  Value* decays = node.scalar(1, queries);
  if (rule.is_gated)
    decays = node.apply(kExp, {by_head(kDecay, "decay", {heads, floor_div(width_of(kDecay), heads)})});
  Values inputs{past_state(node, kPast, {batch, heads, keys, values}), node.apply(kMul, {queries, factor}),
                by_head(kKey, "key", {heads, keys}), by_head(kValue, "value", {heads, values}),
                node.add(ir::Broadcast{each_key}, {decays})};
  if (rule.is_delta)
    inputs.push_back(
        node.add(ir::Broadcast{{batch, tokens, heads}}, {by_head(kBeta, "beta", {width_of(kBeta)})}));

  const Values results = node.add_all(ir::LinearAttention{}, inputs);
  return Values{node.cast(node.reshape(results[0], {batch, tokens, query_heads * values}), type),
                node.cast(results[1], state_type)};
}

}  // namespace

OperatorTable linear_attention_operators() {
  return {{"CausalConvWithState", causal_conv}, {"LinearAttention", linear_attention}};
}

}  // namespace tilefuse::frontend
