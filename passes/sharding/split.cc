#include "passes/sharding/split.h"

#include <algorithm>
#include <numeric>

#include "ir/ops/matmul.h"
#include "passes/quantization/reblock.h"

namespace tilefuse::passes {
namespace {

std::optional<ir::Size> quotient(const ir::Size& whole, const ir::Size& part) {
  return divides(part, whole) ? std::optional(floor_div(whole, part)) : std::nullopt;
}

std::optional<Dimension> last_axis_of(const ir::Value& value) {
  const int64_t extent = value.shape().back().constant().value_or(0);
  return extent > 1 ? std::optional(Dimension{value.rank() - 1, extent}) : std::nullopt;
}

// The input's dimension must start at the same place in row-major order. The counts of elements agree, so
// either what lies inside it or what lies outside it can show that.
std::optional<Split> split_in_order(std::span<const ir::Size> from, std::span<const ir::Size> to,
                                    const Dimension& dimension) {
  const ir::Size inside = dimension.extent * ir::product(to.subspan(dimension.axis + 1));
  const ir::Size outside = dimension.outer * ir::product(to.first(dimension.axis));
  for (size_t axis = 0; axis < from.size(); ++axis) {
    const auto within_axis = [&](const ir::Size& factor) { return quotient(from[axis], factor); };
    const std::optional<ir::Size> size = quotient(inside, ir::product(from.subspan(axis + 1))).or_else([&] {
      return quotient(outside, ir::product(from.first(axis))).and_then(within_axis);
    });
    const int64_t extent = size ? size->constant().value_or(0) : 0;
    const std::optional<ir::Size> outer = within_axis(extent);
    if (extent < 2 || !outer) continue;
    const int64_t common = std::gcd(extent, dimension.extent);
    const int64_t unit = dimension.extent / common;
    return Split{dimension, unit, {Link{{axis, extent, *outer}, extent / common, unit}}};
  }
  return std::nullopt;
}

// An axis map links whole axes, while a dimension may be the inner factor of one.
std::optional<Link> link_dimension(const ir::AxisMap::Link& link, const ir::Shape& input,
                                   const Dimension& dimension) {
  const auto& [axis, extent, outer] = dimension;
  if (link.block > 1) {
    if (outer != 1 && extent % link.block != 0) return std::nullopt;
    return Link{.dimension = {link.axis, ceil_div(extent, link.block), outer}, .divisor = link.block};
  }
  if (link.offset == 0 && input[link.axis] == outer * extent) return Link{{link.axis, extent, outer}};
  if (outer != 1 || !link.offset.constant() || !input[link.axis].constant()) return std::nullopt;
  return Link{.dimension = {link.axis, input[link.axis].constant_term()},
              .offset = link.offset.constant_term()};
}

std::optional<Split> split_by(const ir::AxisMap& map, const Dimension& dimension, int64_t unit = 1) {
  Split split{dimension, unit};
  for (const std::optional<ir::AxisMap::Link>& link : map.links()) {
    const ir::Shape& input = map.input(split.links.size()).shape;
    split.links.push_back(link ? link_dimension(*link, input, dimension) : std::nullopt);
    if (!link) continue;
    if (!split.links.back()) return std::nullopt;
    split.unit = std::lcm(split.unit, link->block);
  }
  return split;
}

}  // namespace

Interval Link::follow(Interval part) const {
  return {offset + part.begin / divisor * multiplier, offset + ceil_div(part.end, divisor) * multiplier};
}

int64_t Link::unit_for(int64_t unit) const { return unit / std::gcd(unit, multiplier) * divisor; }

Interval Split::widen(Interval wanted) const {
  return {wanted.begin / unit * unit, std::min(round_up(wanted.end, unit), dimension.extent)};
}

std::optional<Split> split_result(const ir::Node& node, const Dimension& dimension) {
  // A table stays whole, since a rank touches only the entries that it looks up.
  if (node.op().traits().indexed_axis && node.input(0)->constant()) return std::nullopt;
  const ir::Types inputs = ir::types_of(node.inputs());
  const ir::Shape& result = node.output()->shape();
  return node.op().map_axis(inputs, result, dimension.axis).and_then([&](const ir::AxisMap& map) {
    return map.is_in_order() ? split_in_order(inputs[0].shape, result, dimension) : split_by(map, dimension);
  });
}

std::optional<Split> split_columns(const ir::Node& matmul) {
  return last_axis_of(*matmul.output()).and_then([&](const Dimension& columns) {
    return split_result(matmul, columns);
  });
}

std::optional<Split> split_depth(const ir::Node& matmul) {
  const ir::MatMul& op = *matmul.op().as<ir::MatMul>();
  const ir::Types inputs = ir::types_of(matmul.inputs());
  return last_axis_of(*matmul.input(0)).and_then([&](const Dimension& depth) -> std::optional<Split> {
    ir::AxisMap map(inputs, inputs[0].shape, depth.axis);
    if (!op.map_depth(map)) return std::nullopt;
    // Activations are rounded, and rotated, in blocks that count from the start of K.
    return split_by(
        map, depth,
        std::lcm(op.rotated ? ir::kRotationBlock : 1, std::max<int64_t>(op.rounding_block(inputs), 1)));
  });
}

}  // namespace tilefuse::passes
