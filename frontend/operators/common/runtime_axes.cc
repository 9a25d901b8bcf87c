#include "frontend/operators/common/runtime_axes.h"

#include <algorithm>

#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Shape;
using ir::Size;

// Flags by listed axis, and then by the tensor's.
std::vector<Shape> matches(NodeView& node, const Shape& axes, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (are_constant(axes) || axes.size() > rank) resolve_axes(axes, rank);
  std::vector<Shape> flags;
  Shape totals(rank);
  for (const Size& axis : axes) {
    node.require_at_most(-count, axis, "an axis is out of range");
    node.require_at_most(axis, count - 1, "an axis is out of range");
    Shape own;
    for (int64_t candidate = 0; candidate < count; ++candidate)
      own.push_back(max(is_equal(axis, candidate) + is_equal(axis, candidate - count), 0));
    flags.push_back(node.named(own));
    std::ranges::transform(totals, flags.back(), totals.begin(), std::plus());
  }
  for (const Size& total : totals) node.require_at_most(total, 1, "an axis is listed twice");
  return flags;
}

// Whether an axis is not flagged, and has `position` among those that are not.
Size is_kept_at(const Shape& flags, size_t axis, int64_t position) {
  const Size flagged_before = std::ranges::fold_left(std::span(flags).first(axis), Size(), std::plus());
  return (1 - flags[axis]) * is_equal(static_cast<int64_t>(axis) - flagged_before, position);
}

}  // namespace

bool are_constant(std::span<const Size> sizes) {
  return std::ranges::all_of(sizes, [](const Size& size) { return size.constant().has_value(); });
}

Shape named_extents(NodeView& node, Shape shape) {
  for (Size& size : shape) size = max(size, 0);
  return node.named(shape);
}

Shape by_axis(NodeView& node, const Shape& axes, const Shape& values, const Shape& others) {
  const std::vector<Shape> flags = matches(node, axes, others.size());
  Shape result;
  for (size_t axis = 0; axis < others.size(); ++axis) {
    Size is_listed;
    Size value;
    for (size_t i = 0; i < axes.size(); ++i) {
      is_listed = is_listed + flags[i][axis];
      value = value + flags[i][axis] * values[i];
    }
    result.push_back(value + (1 - is_listed) * others[axis]);
  }
  return are_constant(axes) ? result : node.named(result);
}

Shape axis_flags(NodeView& node, const Shape& axes, size_t rank) {
  return by_axis(node, axes, Shape(axes.size(), 1), Shape(rank, 0));
}

Shape without_flagged(NodeView& node, const Shape& shape, const Shape& flags, size_t count) {
  Shape kept(shape.size() - count);
  for (int64_t position = 0; position < std::ssize(kept); ++position) {
    for (size_t axis = position; axis <= position + count; ++axis)
      kept[position] = kept[position] + is_kept_at(flags, axis, position) * shape[axis];
  }
  return are_constant(flags) ? kept : named_extents(node, kept);
}

Shape with_flagged(NodeView& node, const Shape& shape, const Shape& flags) {
  Shape grown = flags;
  for (size_t axis = 0; axis < grown.size(); ++axis) {
    for (int64_t position = 0; position < std::ssize(shape); ++position)
      grown[axis] = grown[axis] + is_kept_at(flags, axis, position) * shape[position];
  }
  return are_constant(flags) ? grown : named_extents(node, grown);
}

}  // namespace tilefuse::frontend
