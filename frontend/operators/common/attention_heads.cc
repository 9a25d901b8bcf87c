#include "frontend/operators/common/attention_heads.h"

#include <cmath>

#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/reductions.h"
#include "ir/ops/rotary.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;
using enum ir::Function;

const ir::Transpose& swap_heads_and_positions() {
  static const ir::Transpose op{{0, 2, 1, 3}};
  return op;
}

ir::Shape inserted(ir::Shape shape, size_t axis, const ir::Size& size) {
  shape.insert(shape.begin() + axis, size);
  return shape;
}

// The heads as two axes, [groups, heads in a group], unless each is a group of its own.
class Grouping {
 public:
  Grouping(NodeView& node, const ir::Size& heads, const ir::Size& groups)
      : node_(node), heads_(heads), groups_(groups), members_(floor_div(heads, max(groups, 1))) {
    node.require_equal(heads, groups * members_, "its query heads are no multiple of its key heads");
  }

  Value* of_queries(Value* x) const {
    ir::Shape shape = x->shape();
    if (members_ == 1 || shape[1] == 1) return of_keys(x);
    shape[1] = heads_;
    if (shape != x->shape()) x = node_.add(ir::Broadcast{shape}, {x});
    shape[1] = groups_;
    return node_.reshape(x, inserted(shape, 2, members_));
  }
  Value* of_keys(Value* x) const { return members_ == 1 ? x : node_.reshape(x, inserted(x->shape(), 2, 1)); }
  Value* ungrouped(Value* x) const {
    const ir::Shape& shape = x->shape();
    return members_ == 1 ? x : node_.reshape(x, {shape[0], heads_, shape[3], shape[4]});
  }
  // Transposed before the groups are merged, so that attention can write its result in this order.
  Value* joined(Value* x) const {
    if (members_ == 1) return join_heads(node_, x);
    const ir::Shape& shape = x->shape();
    return node_.reshape(node_.add(ir::Transpose{{0, 3, 1, 2, 4}}, {x}),
                         {shape[0], shape[3], heads_ * shape[4]});
  }

 private:
  NodeView& node_;
  ir::Size heads_;
  ir::Size groups_;
  ir::Size members_;
};

Value* softmax(NodeView& node, Value* scores, Value* sinks) {
  if (!sinks) return node.add(ir::Softmax{}, {scores});
  ir::Shape shape = scores->shape();
  const ir::Size keys = std::exchange(shape.back(), 1);
  const int64_t last = std::ssize(shape) - 1;
  Value* column = node.add(ir::Broadcast{shape}, {node.cast(sinks, scores->element())});
  return node.add(ir::Slice{last, 0, keys},
                  {node.add(ir::Softmax{}, {node.add(ir::Concat{last}, {scores, column})})});
}

}  // namespace

void require_rank(const Value* value, std::string_view role, size_t rank) {
  if (value->rank() != rank)
    fail(ErrorKind::kInvalidModel, "its {} is {}, but must have {} axes", role, value->type(), rank);
}

Value* split_heads(NodeView& node, Value* x, const ir::Size& heads) {
  const ir::Shape& shape = x->shape();
  const ir::Size width = floor_div(shape[2], heads);
  node.require_equal(shape[2], heads * width,
                     fmt::format("{} cannot be divided into {} heads", x->type(), heads));
  return node.add(swap_heads_and_positions(), {node.reshape(x, {shape[0], shape[1], heads, width})});
}

Value* join_heads(NodeView& node, Value* x) {
  const ir::Shape& shape = x->shape();
  return node.reshape(node.add(swap_heads_and_positions(), {x}), {shape[0], shape[2], shape[1] * shape[3]});
}

Value* by_head(NodeView& node, Value* x, std::string_view heads_attribute, int64_t heads) {
  if (x->rank() == 4) return x;
  require_rank(x, "input, unless it has an axis of heads,", 3);
  if (heads < 1) fail(ErrorKind::kInvalidModel, "it needs {} for an input of three axes", heads_attribute);
  return split_heads(node, x, heads);
}

Value* shaped_like(NodeView& node, Value* by_head, const Value* input) {
  return input->rank() == 4 ? by_head : join_heads(node, by_head);
}

Angles Angles::at(NodeView& node, Value* positions) const {
  require_rank(cos, "table of cosines", 2);
  return {node.add(ir::Gather{0}, {cos, positions}), node.add(ir::Gather{0}, {sin, positions})};
}

Value* rotate(NodeView& node, Value* x, const Angles& angles, bool is_interleaved) {
  const auto for_both_members = [&](Value* angle, std::string_view role) {
    require_rank(angle, role, 3);
    const ir::Shape by_head = inserted(angle->shape(), 1, 1);
    const size_t member_axis = is_interleaved ? 4 : 3;
    Value* both = node.add(ir::Broadcast{inserted(by_head, member_axis, 2)},
                           {node.reshape(angle, inserted(by_head, member_axis, 1))});

    return node.reshape(both, {by_head[0], 1, by_head[2], 2 * by_head[3]});
  };
  Value* turned = node.add(ir::Rotary{is_interleaved}, {x, for_both_members(angles.cos, "tensor of cosines"),
                                                        for_both_members(angles.sin, "tensor of sines")});
  node.require_broadcasts_to(turned, x);
  return node.reshape(turned, x->shape());
}

Value* rotate_first(NodeView& node, Value* x, const Angles& angles, int64_t width, bool is_interleaved) {
  require_rank(angles.cos, "tensor of cosines", 3);
  node.require_equal(width == 0 ? x->shape()[3] : width, 2 * angles.cos->shape()[2],
                     "it needs an angle for each pair that it turns");
  return rotate(node, x, angles, is_interleaved);
}

Value* positions_from(NodeView& node, Value* first, const ir::Size& count) {
  Value* column = node.reshape(node.cast(first, ElementType::kInt64), {first->type().count(), 1});
  return node.apply(kAdd, {column, node.add(ir::Iota{count}, {})});
}

Value* is_up_to(NodeView& node, const ir::Size& keys, Value* last) {
  const ir::Shape& shape = last->shape();
  return node.apply(kLessOrEqual,
                    {node.add(ir::Iota{keys}, {}), node.reshape(last, {shape[0], 1, shape[1], 1})});
}

Value* as_bias(NodeView& node, Value* is_seen, const Value* like) {
  return node.apply(kSelect, {is_seen, node.scalar(0, like), node.scalar(-INFINITY, like)});
}

AttentionStages attend(NodeView& node, Value* q, Value* k, Value* v, const AttentionOptions& options) {
  if (!is_float(q->element())) fail(ErrorKind::kInvalidModel, "its queries are {}, not floats", q->type());
  const Grouping grouping(node, q->shape()[1], k->shape()[1]);
  node.require_equal(k->shape()[1], v->shape()[1], "its keys and values differ in their heads");
  const double scale = options.scale
                           ? *options.scale
                           : 1 / std::sqrt(require_constant(q->shape()[3], "head size, without a scale,"));

  Value* queries = node.apply(kMul, {grouping.of_queries(q), node.scalar(scale, q)});
  Value* product =
      node.add(ir::MatMul{}, {queries, grouping.of_keys(node.add(ir::Transpose{{0, 1, 3, 2}}, {k}))});
  Value* capped = product;
  if (options.softcap > 0) {
    Value* cap = node.scalar(options.softcap, q);
    capped = node.apply(kMul, {node.apply(kTanh, {node.apply(kDiv, {product, cap})}), cap});
  }
  const auto like_scores = [&](Value* term) {
    node.require_broadcasts_to(term, grouping.ungrouped(product));
    ir::Shape shape = term->shape();
    shape.insert(shape.begin(), 4 - shape.size(), 1);
    return grouping.of_queries(node.reshape(term, shape));
  };
  Value* biased = capped;
  for (Value* addend : options.addends) biased = node.apply(kAdd, {biased, like_scores(addend)});
  Value* is_blind = nullptr;
  if (options.bias) {
    Value* bias = like_scores(options.bias);
    biased = node.apply(kAdd, {biased, bias});
    if (options.may_hide_all) {
      Value* largest = node.add(ir::Reduce{ir::Reduction::kMax, {std::ssize(bias->shape()) - 1}}, {bias});
      is_blind = node.apply(kEqual, {largest, node.scalar(-INFINITY, largest)});
    }
  }
  const auto finished = [&](Value* x) {
    x = node.cast(x, q->element());
    return is_blind ? node.apply(kSelect, {is_blind, node.scalar(0, x), x}) : x;
  };
  Value* weights = softmax(node, node.cast(biased, options.softmax_type.value_or(q->element())),
                           options.sinks ? like_scores(options.sinks) : nullptr);
  Value* result = finished(node.add(ir::MatMul{}, {node.cast(weights, v->element()), grouping.of_keys(v)}));
  return {grouping.ungrouped(product),           grouping.ungrouped(capped), grouping.ungrouped(biased),
          grouping.ungrouped(finished(weights)), grouping.ungrouped(result), grouping.joined(result)};
}

}  // namespace tilefuse::frontend
