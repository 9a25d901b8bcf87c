// The attention of ONNX Runtime's transformer optimizer, with its input projection or without.
#include <algorithm>
#include <array>

#include "frontend/operators/microsoft/operators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend::microsoft {
namespace {

using ir::Value;
using enum ElementType;
using enum ir::Function;

// Queries, keys and values.
using Triple = std::array<Value*, 3>;

// Whether each key is not padding, as [batch, 1, queries or 1, keys].
Value* is_token(NodeView& node, Value* mask, const ir::Size& batch, const ir::Size& keys) {
  require_type(mask, "mask", {kInt32});
  if (mask->rank() == 2 || mask->rank() == 3) {
    Value* is_set = node.apply(kLess, {node.scalar(0, mask), mask});
    return unsqueeze(node, mask->rank() == 2 ? unsqueeze(node, is_set, 1) : is_set, 1);
  }
  if (mask->rank() != 1)
    fail(ErrorKind::kUnsupported, "its mask is {}, but only 1 to 3 axes are supported", mask->type());

  // A vector starts with where each sequence ends. Where each starts may follow, or offsets for a GPU.
  const ir::Size& count = mask->shape()[0];
  const ir::Size has_starts = is_equal(count, 2 * batch);
  const auto is_before = [&](Value* ends) {
    Value* column = node.reshape(node.cast(ends, kInt64), {batch, 1, 1, 1});
    return node.apply(kLess, {positions(node, keys), column});
  };
  if (count == batch) return is_before(mask);
  node.require_at_most(1, is_equal(count, batch) + has_starts + is_equal(count, 3 * batch + 2),
                       fmt::format("its mask is {}, which does not suit a batch of {}", mask->type(), batch));
  Value* starts = node.cast(columns_of(node, mask, has_starts * batch, batch), kInt64);
  Value* is_early = is_before(with_size(node, kMul, starts, has_starts));
  return node.apply(kAnd, {is_before(columns_of(node, mask, 0, batch)), node.apply(kNot, {is_early})});
}

// The keys and values are by head, and `added` of them are new. The mask and the bias may be null.
AttentionStages attend_masked(NodeView& node, const Triple& parts, const ir::Size& added, Value* mask,
                              Value* bias) {
  const auto [q, k, v] = parts;
  const ir::Size keys = k->shape()[2];
  require_floats(q, "queries");
  node.require_equal(q->shape()[0], k->shape()[0], "its queries and keys differ in their batch");
  node.require_equal(q->shape()[0], v->shape()[0], "its queries and values differ in their batch");
  node.require_equal(q->shape()[1], k->shape()[1], "its queries and keys differ in their heads");

  // Both are finite, so that a sequence of nothing but padding gives no NaN.
  const double lowest = ir::lowest_of(q->element()).as_real();
  const double padding = std::max<double>(node.real("mask_filter_value", -10000), lowest);
  Value* penalty = nullptr;
  if (mask) {
    Value* is_seen = is_token(node, mask, q->shape()[0], keys);
    penalty = node.apply(kSelect, {is_seen, node.scalar(0, q), node.scalar(padding, q)});
  }
  if (node.flag("unidirectional")) {
    node.require_equal(added, q->shape()[2], "it is unidirectional, and so needs a new key for each query");
    Value* is_seen = is_up_to(node, keys, positions_from(node, node.sizes({}, {keys - added}), added));
    penalty = node.apply(kSelect, {is_seen, penalty ? penalty : node.scalar(0, q), node.scalar(lowest, q)});
  }

  if (bias) require_rank(bias, "attention_bias", 4);
  return attend(
      node, q, k, v,
      {.scale = attention_scale(node), .bias = penalty, .addends = bias ? ir::Values{bias} : ir::Values{}});
}

// Attention and QAttention, once the input is projected. A cache holds the keys, and then the values.
Results self_attention(NodeView& node, Value* projected, Value* mask, Value* past, Value* bias) {
  require_default(node, "do_rotary");
  require_default(node, "rotary_embedding_dim");
  require_default(node, "past_present_share_buffer");
  const int64_t heads = extent_attribute(node, "num_heads");
  const ir::Size& columns = projected->shape()[2];
  ir::Shape widths(3, floor_div(columns, 3));
  if (const auto given = node.optional_attribute<ir::Axes>("qkv_hidden_sizes")) {
    if (given->size() != widths.size() || std::ranges::min(*given) < 1)
      fail(ErrorKind::kInvalidModel, "its qkv_hidden_sizes are {}", format_list(*given));
    widths.assign(given->begin(), given->end());
  }
  node.require_equal(ir::sum(widths), columns, "its weight does not divide into queries, keys and values");

  Triple parts{};
  ir::Size first = 0;
  for (size_t i = 0; i < parts.size(); first = first + widths[i++])
    parts[i] = split_heads(node, columns_of(node, projected, first, widths[i]), heads);
  if (past) {
    require_rank(past, "cache", 5);
    node.require_equal(past->shape()[0], 2, "its cache is not a pair of keys and values");
    for (const int64_t half : {0, 1}) {
      const ir::Shape shape(past->shape().begin() + 1, past->shape().end());
      Value* held = node.reshape(node.add(ir::Slice{0, half, 1}, {past}), shape);
      parts[1 + half] = node.add(ir::Concat{2}, {held, parts[1 + half]});
    }
  }
  Value* y = attend_masked(node, parts, projected->shape()[1], mask, bias).joined;
  if (!node.has_optional_outputs()) return y;
  return ir::Values{y, node.add(ir::Concat{0}, {unsqueeze(node, parts[1], 0), unsqueeze(node, parts[2], 0)})};
}

void require_projection(NodeView& node) {
  require_rank(node.input(0), "input", 3);
  require_rank(node.input(1), "weight", 2);
}

Results attention(NodeView& node) {
  require_projection(node);
  Value* projected = plus_bias(node, multiply(node, node.input(0), node.input(1)), node.optional_input(2));
  return self_attention(node, projected, node.optional_input(3), node.optional_input(4),
                        node.optional_input(5));
}

Results quantized_attention(NodeView& node) {
  require_projection(node);
  Value* product = multiply_quantized(node, {node.input(0), node.input(3), node.optional_input(6)},
                                      {node.input(1), node.input(4), node.optional_input(7)});
  return self_attention(node, plus_bias(node, product, node.input(2)), node.optional_input(5),
                        node.optional_input(8), nullptr);
}

// The members of [batch, positions, heads, members, width], by head.
ir::Values unpack_members(NodeView& node, Value* packed, int64_t heads, int64_t members) {
  require_rank(packed, "packed input", 5);
  const ir::Shape& shape = packed->shape();
  require_shape(node, packed, "packed input", {shape[0], shape[1], heads, members, shape[4]});
  ir::Values all;
  for (int64_t member = 0; member < members; ++member) {
    Value* one = node.add(ir::Slice{3, member, 1}, {packed});
    all.push_back(swap_axes(node, node.reshape(one, {shape[0], shape[1], heads, shape[4]}), 1, 2));
  }
  return all;
}

// By head. Keys and values that come by head are those of an earlier run, and have their bias already.
Triple multi_head_inputs(NodeView& node) {
  const int64_t heads = extent_attribute(node, "num_heads");
  if (!node.optional_input(1)) {
    const ir::Values all = unpack_members(node, node.input(0), heads, 3);
    return {all[0], all[1], all[2]};
  }
  require_rank(node.input(0), "query", 3);
  if (!node.optional_input(2)) {
    const ir::Values both = unpack_members(node, node.input(1), heads, 2);
    return {split_heads(node, node.input(0), heads), both[0], both[1]};
  }
  Triple parts{node.input(0), node.input(1), node.input(2)};
  ir::Shape widths;
  for (const Value* x : parts) {
    if (x->rank() != 4) require_rank(x, "key or value, unless it has an axis of heads,", 3);
    widths.push_back(x->rank() == 4 ? heads * x->shape()[3] : x->shape()[2]);
  }
  Value* bias = node.optional_input(3);
  if (bias) require_shape(node, bias, "bias", {ir::sum(widths)});
  ir::Size first = 0;
  for (size_t i = 0; i < parts.size(); first = first + widths[i++]) {
    Value* own_bias = bias && parts[i]->rank() == 3 ? columns_of(node, bias, first, widths[i]) : nullptr;
    parts[i] = by_head(node, plus_bias(node, parts[i], own_bias), "num_heads", heads);
  }
  return parts;
}

Results multi_head_attention(NodeView& node) {
  auto [q, k, v] = multi_head_inputs(node);
  const ir::Size added = k->shape()[2];
  if (node.optional_input(6) || node.optional_input(7)) {
    k = node.add(ir::Concat{2}, {node.input(6), k});
    v = node.add(ir::Concat{2}, {node.input(7), v});
  }
  const AttentionStages stages =
      attend_masked(node, {q, k, v}, added, node.optional_input(4), node.optional_input(5));
  return ir::Values{stages.joined, k, v, stages.biased};
}

}  // namespace

OperatorTable multi_head_operators() {
  return {
      {"com.microsoft.Attention", attention},
      {"com.microsoft.MultiHeadAttention", multi_head_attention},
      {"com.microsoft.QAttention", quantized_attention},
  };
}

}  // namespace tilefuse::frontend::microsoft
