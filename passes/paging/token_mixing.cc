#include "passes/paging/token_mixing.h"

#include <algorithm>
#include <ranges>

namespace tilefuse::passes {
namespace {

// The first axis whose size is not fixed, or else the rank.
size_t token_axis(const ir::Shape& shape) {
  return std::ranges::find_if(shape, [](const ir::Size& size) { return !size.constant(); }) - shape.begin();
}

// In row-major order, a value is [this many, tokens, the rest].
ir::Size outside_tokens(const ir::Shape& shape) {
  return ir::product(std::span(shape).first(token_axis(shape)));
}

}  // namespace

bool mixes_tokens(const ir::Node& node, const ir::Size& tokens) {
  const auto is_fixed = [](const ir::Value* value) { return ir::fixed(value->shape()).has_value(); };
  const auto counts_tokens = [](const ir::Op& op) { return symbol_count(op.attributes()) > 0; };
  if (std::ranges::all_of(node.inputs(), is_fixed) && !counts_tokens(node.op())) return false;

  const ir::Shape& result = node.output()->shape();
  const ir::Size share = floor_div(ir::product(result), tokens);
  const size_t axis = token_axis(result);
  if (axis == result.size() || !share.constant() || share * tokens != ir::product(result)) return true;

  const ir::Types inputs = ir::types_of(node.inputs());
  const std::optional<ir::AxisMap> map = node.op().map_axis(inputs, result, axis);
  ir::Shape one_token = result;
  one_token[axis] = floor_div(result[axis], tokens);
  if (!map || counts_tokens(node.op().for_part(axis, one_token))) return true;
  if (map->is_in_order()) return outside_tokens(inputs[0].shape) != outside_tokens(result);
  // Each input that has tokens must give the result's own, and no other input may go by their place in the
  // step.
  return !std::ranges::equal(
      inputs, map->links(), [&](const ir::Type& input, const std::optional<ir::AxisMap::Link>& link) {
        if (!link) return ir::fixed(input.shape).has_value();
        return link->block == 1 && link->offset == 0 && input.shape[link->axis] == result[axis];
      });
}

}  // namespace tilefuse::passes
