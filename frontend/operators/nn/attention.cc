// Attention and rotary embeddings as single operators, ONNX's and ONNX Runtime's.
#include <cmath>

#include "frontend/operators/common/attention_heads.h"
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/kv_cache.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;
using enum ir::Function;

// An input that is by head already, or has the number of heads that the attribute gives.
Value* by_head(NodeView& node, Value* x, std::string_view heads_attribute, int64_t heads) {
  if (x->rank() == 4) return x;
  require_rank(x, "input, unless it has an axis of heads,", 3);
  if (heads < 1) fail(ErrorKind::kInvalidModel, "it needs {} for an input of three axes", heads_attribute);
  return split_heads(node, x, heads);
}

Value* shaped_like(NodeView& node, Value* by_head, const Value* input) {
  return input->rank() == 4 ? by_head : join_heads(node, by_head);
}

// A `width` of 0 turns the whole head.
Value* rotate_first(NodeView& node, Value* x, const Angles& angles, int64_t width, bool is_interleaved) {
  require_rank(angles.cos, "tensor of cosines", 3);
  node.require_equal(width == 0 ? x->shape()[3] : width, 2 * angles.cos->shape()[2],
                     "it needs an angle for each pair that it turns");
  return rotate(node, x, angles, is_interleaved);
}

Results rotary_embedding(NodeView& node) {
  Value* x = by_head(node, node.input(0), "num_heads", node.integer("num_heads", 0));
  Angles angles{node.input(1), node.input(2)};
  if (Value* positions = node.optional_input(3)) angles = angles.at(node, positions);
  x = rotate_first(node, x, angles, node.integer("rotary_embedding_dim", 0), node.flag("interleaved"));
  return shaped_like(node, x, node.input(0));
}

Results microsoft_rotary_embedding(NodeView& node) {
  if (node.real("scale", 1) != 1 || node.flag("is_packed_batching"))
    fail(ErrorKind::kUnsupported, "a scale and packed batches are not supported");
  Value* input = node.input(0);
  const Angles tables{node.input(2), node.input(3)};
  require_rank(tables.cos, "table of cosines", 2);
  const int64_t width = node.integer("rotary_embedding_dim", 0);
  const int64_t heads = node.integer("num_heads", 0);
  // If whole heads are turned, the tables can say how wide one is.
  Value* x = width == 0 && heads == 0 && input->rank() == 3
                 ? split_heads(node, input, floor_div(input->shape()[2], 2 * tables.cos->shape()[1]))
                 : by_head(node, input, "num_heads", heads);
  Value* positions = node.input(1);
  if (positions->rank() < 2) positions = positions_from(node, node.reshape(positions, {}), x->shape()[2]);
  return shaped_like(node, rotate_first(node, x, tables.at(node, positions), width, node.flag("interleaved")),
                     input);
}

// Whether each of `keys` positions is at most `last`, which is [batch, queries], as [batch, 1, queries,
// keys].
Value* is_up_to(NodeView& node, const ir::Size& keys, Value* last) {
  const ir::Shape& shape = last->shape();
  return node.apply(kLessOrEqual,
                    {node.add(ir::Iota{keys}, {}), node.reshape(last, {shape[0], 1, shape[1], 1})});
}

// From opset 24, the keys past the end of a mask are unseen.
Value* mask_as_bias(NodeView& node, Value* mask, const Value* q, const ir::Size& keys) {
  Value* bias =
      mask->element() == ElementType::kBool ? as_bias(node, mask, q) : node.cast(mask, q->element());
  if (node.opset() < 24 || bias->rank() == 0 || bias->shape().back() == keys) return bias;
  ir::Shape missing = bias->shape();
  node.require_at_most(missing.back(), keys, "its mask is longer than its keys");
  missing.back() = keys - missing.back();
  return node.add(ir::Concat{std::ssize(missing) - 1},
                  {bias, node.add(ir::Broadcast{missing}, {node.scalar(-INFINITY, q)})});
}

// How many keys a query sees on one side of its own position, if there is a limit.
std::optional<int64_t> window_size(NodeView& node, std::string_view name) {
  const int64_t size = node.integer(name, -1);
  if (size < -1) fail(ErrorKind::kInvalidModel, "its {} is {}, but must be at least -1", name, size);
  return size < 0 ? std::nullopt : std::optional(std::min(size, ir::kMaxTensorBytes));
}

Results attention(NodeView& node) {
  const int64_t kv_heads = node.integer("kv_num_heads", 0);
  Value* q = by_head(node, node.input(0), "q_num_heads", node.integer("q_num_heads", 0));
  Value* k = by_head(node, node.input(1), "kv_num_heads", kv_heads);
  Value* v = by_head(node, node.input(2), "kv_num_heads", kv_heads);
  const ir::Size new_keys = k->shape()[2];
  if (node.optional_input(4) || node.optional_input(5)) {
    k = node.add(ir::Concat{2}, {node.input(4), k});
    v = node.add(ir::Concat{2}, {node.input(5), v});
  }
  const ir::Size keys = k->shape()[2];

  AttentionOptions options{.scale = node.optional_attribute<float>("scale"),
                           .softcap = node.real("softcap", 0),
                           .softmax_type = type_attribute(node, "softmax_precision")};
  const auto add_bias = [&](Value* bias) {
    options.bias = options.bias ? node.apply(kAdd, {options.bias, bias}) : bias;
  };
  const auto hide_after = [&](Value* last) { add_bias(as_bias(node, is_up_to(node, keys, last), q)); };
  if (Value* mask = node.optional_input(3)) add_bias(mask_as_bias(node, mask, q, keys));
  Value* lengths = node.optional_input(6);
  // The queries of a sequence that has a length of its own are its last positions.
  const auto back_from_end = [&](const ir::Size& count) {
    return node.apply(kSub, {node.cast(lengths, ElementType::kInt64), node.sizes({}, {count})});
  };
  const ir::Size queries = q->shape()[2];
  options.may_hide_all = options.bias || lengths;
  const auto beyond_queries = [&](int64_t distance) {
    Value* first = lengths ? back_from_end(queries - distance) : node.sizes({}, {keys - new_keys + distance});
    return positions_from(node, first, queries);
  };
  const std::optional<int64_t> right = window_size(node, "right_window_size");
  if (node.flag("is_causal")) {
    hide_after(beyond_queries(0));
  } else {
    if (lengths) hide_after(positions_from(node, back_from_end(1), 1));
    if (right) hide_after(beyond_queries(*right));
  }
  if (const std::optional<int64_t> left = window_size(node, "left_window_size")) {
    add_bias(as_bias(node, node.apply(kNot, {is_up_to(node, keys, beyond_queries(-*left - 1))}), q));
    options.may_hide_all |= !ir::always_at_most(queries, new_keys + *left);
  }
  if (!options.scale && !q->shape()[3].constant()) {
    q = node.apply(kMul, {q, inverse_root(node, q->shape()[3], q->element())});
    options.scale = 1;
  }

  const auto [product, capped, biased, weights, result, joined] = attend(node, q, k, v, options);
  const std::array stages{product, capped, biased, weights};
  const int64_t stage = node.integer("qk_matmul_output_mode", 0);
  if (stage < 0 || stage >= std::ssize(stages))
    fail(ErrorKind::kInvalidModel, "there is no qk_matmul_output_mode {}", stage);
  return ir::Values{node.input(0)->rank() == 4 ? result : joined, k, v, stages[stage]};
}

// Q, K and V by head, from three inputs or from one that holds them in that order.
std::array<Value*, 3> grouped_inputs(NodeView& node) {
  const int64_t heads = extent_attribute(node, "num_heads");
  const int64_t kv_heads = extent_attribute(node, "kv_num_heads");
  const std::array counts{heads, kv_heads, kv_heads};
  const bool is_packed = !node.optional_input(1) && !node.optional_input(2);
  std::array<Value*, 3> parts{};
  int64_t earlier = 0;
  for (size_t i = 0; i < parts.size(); earlier += counts[i++]) {
    Value* x = node.input(is_packed ? 0 : i);
    require_rank(x, "query, key or value", 3);
    if (is_packed) {
      const ir::Size width = floor_div(x->shape()[2], heads + 2 * kv_heads);
      node.require_equal(x->shape()[2], width * (heads + 2 * kv_heads),
                         "its packed input is no whole number of heads");
      x = node.add(ir::Slice{2, width * earlier, width * counts[i]}, {x});
    }
    parts[i] = split_heads(node, x, counts[i]);
  }
  return parts;
}

// ONNX Runtime saves these with their defaults.
void refuse_rare_features(NodeView& node) {
  const auto is_quantized = [&](std::string_view name) {
    return node.optional_attribute<std::string>(name).value_or("NONE") != "NONE";
  };
  const std::initializer_list<std::pair<std::string_view, bool>> features{
      {"smooth_softmax", node.integer("smooth_softmax", 0) > 0},
      {"qk_output", node.flag("qk_output")},
      {"causal", !node.flag("causal", true)},
      {"k_quant_type", is_quantized("k_quant_type")},
      {"v_quant_type", is_quantized("v_quant_type")},
      {"kv_cache_bit_width", node.flag("kv_cache_bit_width")},
      {"sliding_window_cache", node.flag("sliding_window_cache")}};
  for (const auto& [name, is_used] : features) {
    if (is_used) fail(ErrorKind::kUnsupported, "only the default of the attribute '{}' is supported", name);
  }
  node.real("qk_norm_epsilon", 0);  // It counts only with inputs that are refused.
}

// seqlens_k, not the cache's shape, says how long each sequence is: past + new - 1. In a first run that is
// less for a prompt with padding after it, whose rows then give nothing of use.
Results group_query_attention(NodeView& node) {
  refuse_rare_features(node);
  auto [q, k, v] = grouped_inputs(node);
  const ir::Size batch = q->shape()[0];
  const ir::Size added = q->shape()[2];
  Value* last = node.reshape(node.cast(node.input(5), ElementType::kInt64), {batch});
  Value* before =
      node.apply(kMax, {node.apply(kSub, {last, node.sizes({}, {added - 1})}), node.scalar(0, last)});
  Value* positions = positions_from(node, before, added);

  const bool is_interleaved = node.flag("rotary_interleaved");
  const Angles tables{node.optional_input(7), node.optional_input(8)};
  if (node.flag("do_rotary")) {
    if (!tables.cos || !tables.sin)
      fail(ErrorKind::kInvalidModel, "it rotates, but lacks its cosines or sines");
    const Angles angles = tables.at(node, positions);
    q = rotate(node, q, angles, is_interleaved);
    k = rotate(node, k, angles, is_interleaved);
  }

  ir::Size keys = node.size_in(node.input(6), "total_sequence_length");
  for (auto [position, part] : {std::pair{3, &k}, std::pair{4, &v}}) {
    node.require_equal((*part)->shape()[2], added, "it needs a new key and value for each query");
    Value* past = node.optional_input(position);
    if (!past) past = node.add(ir::Slice{2, 0, 0}, {*part});
    require_rank(past, "cache", 4);
    if (part == &k) keys = max(keys, past->shape()[2]);
    *part = node.add(ir::Append{keys}, {past, *part, before});
  }

  Value* is_seen = is_up_to(node, keys, positions);
  if (const int64_t window = node.integer("local_window_size", -1); window >= 0) {
    if (window == 0) fail(ErrorKind::kInvalidModel, "its local window is empty");
    Value* is_too_old = is_up_to(node, keys, node.apply(kSub, {positions, node.sizes({}, {window})}));
    is_seen = node.apply(kAnd, {is_seen, node.apply(kNot, {is_too_old})});
  }
  const float scale = node.real("scale", 0);
  const AttentionOptions options{scale == 0 ? std::nullopt : std::optional(scale), node.real("softcap", 0),
                                 as_bias(node, is_seen, q)};
  return ir::Values{attend(node, q, k, v, options).joined, k, v};
}

}  // namespace

OperatorTable attention_operators() {
  return {
      {"Attention", attention},
      {"RotaryEmbedding", rotary_embedding},
      {"com.microsoft.GroupQueryAttention", group_query_attention},
      {"com.microsoft.RotaryEmbedding", microsoft_rotary_embedding},
  };
}

}  // namespace tilefuse::frontend
