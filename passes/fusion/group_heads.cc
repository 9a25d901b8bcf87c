// Exporters copy each head of keys and values for all the query heads that share it. With those query heads
// on an axis of their own, attention broadcasts it instead.
#include <array>

#include "ir/ops/attention.h"
#include "ir/ops/views.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

using ir::Value;

// [batch, heads, positions, width], with each head repeated.
struct Repeated {
  Pattern source = such_that(any(), [](const Value& value) { return value.rank() == 4; });
  Pattern unsqueezed = op<ir::Reshape>({source});
  Pattern expanded = op<ir::Broadcast>({unsqueezed});
  Pattern pattern = op<ir::Reshape>({expanded});

  // How often, unless the shapes show that these ops do something else.
  std::optional<ir::Size> members(const Match& m) const {
    if (m[expanded]->rank() != 5) return std::nullopt;
    const ir::Shape& from = m[source]->shape();
    const ir::Size count = m[expanded]->shape()[2];
    const bool repeats = m[unsqueezed]->shape() == ir::Shape{from[0], from[1], 1, from[2], from[3]} &&
                         m[expanded]->shape() == ir::Shape{from[0], from[1], count, from[2], from[3]} &&
                         m[pattern]->shape() == ir::Shape{from[0], from[1] * count, from[2], from[3]};
    return repeats ? std::optional(count) : std::nullopt;
  }
};

Pattern transpose(const Pattern& x, const ir::Axes& permutation) {
  return op<ir::Transpose>(
      {x}, [=](const ir::Transpose& op, const ir::Node&) { return op.permutation == permutation; });
}

// If `is_joined`, the rule takes in the transpose that follows, so that attention can write in that order.
Rule grouped_heads(bool is_joined) {
  const Repeated k;
  const Repeated v;
  const ir::Transpose keys_last{{0, 1, 3, 2}};
  const Pattern attention =
      op<ir::Attention>({any(), transpose(k.pattern, keys_last.permutation), v.pattern});

  const auto rewrite = [=](Match& m) -> Value* {
    const ir::Node& node = *m[attention]->producer();
    const std::optional<ir::Size> members = k.members(m);
    const ir::Size groups = m[k.source]->shape()[1];
    if (!members || members != v.members(m) || groups != m[v.source]->shape()[1] ||
        node.output()->rank() != 4)
      return m.decline("its keys and values are not repeated alike, head by head");

    ir::Values inputs = node.inputs();
    inputs[1] = m.add(keys_last, {m[k.source]});
    inputs[2] = m[v.source];
    for (size_t i = 0; i < inputs.size(); ++i) {
      ir::Shape shape = inputs[i]->shape();
      shape.insert(shape.begin(), 4 - shape.size(), 1);
      const bool is_shared = i == 1 || i == 2 || shape[1] == 1;
      if (!is_shared && shape[1] != groups * *members)
        return m.decline("a mask may or may not have an axis of heads");
      if (!is_shared) shape[1] = groups;
      shape.insert(shape.begin() + 2, is_shared ? 1 : *members);
      inputs[i] = m.add(ir::Reshape{shape}, {inputs[i]});
    }
    Value* result = m.add(node.op(), inputs);
    if (is_joined) result = m.add(ir::Transpose{{0, 3, 1, 2, 4}}, {result});
    return m.add(ir::Reshape{m.root()->shape()}, {result});
  };
  return {is_joined ? transpose(attention, {0, 2, 1, 3}) : attention, rewrite, "grouped heads"};
}

}  // namespace

bool group_heads(PassContext& context) {
  // One after the other, or the shorter pattern would always match first.
  bool changed = apply_rules(context, std::array{grouped_heads(true)});
  changed |= apply_rules(context, std::array{grouped_heads(false)});
  // Layers that share a cache share its copies too, which go with the last of them.
  Rule shared = grouped_heads(false);
  shared.fusion = {};
  return apply_rules(context, std::array{shared}) || changed;
}

}  // namespace tilefuse::passes
