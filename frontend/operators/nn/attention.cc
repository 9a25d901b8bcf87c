// Attention and rotary embeddings as single operators.
#include <cmath>

#include "frontend/operators/common/attention_heads.h"
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;
using enum ir::Function;

Results rotary_embedding(NodeView& node) {
  Value* x = by_head(node, node.input(0), "num_heads", node.integer("num_heads", 0));
  Angles angles{node.input(1), node.input(2)};
  if (Value* positions = node.optional_input(3)) angles = angles.at(node, positions);
  x = rotate_first(node, x, angles, node.integer("rotary_embedding_dim", 0), node.flag("interleaved"));
  return shaped_like(node, x, node.input(0));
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

}  // namespace

OperatorTable attention_operators() {
  return {
      {"Attention", attention},
      {"RotaryEmbedding", rotary_embedding},
  };
}

}  // namespace tilefuse::frontend
