#include "passes/split.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/ops/attention.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/paged_attention.h"
#include "ir/ops/quantized.h"
#include "ir/ops/reductions.h"
#include "ir/ops/rotary.h"
#include "ir/ops/views.h"
#include "passes/reblock.h"

namespace tilefuse::passes {
namespace {

std::optional<ir::Size> quotient(const ir::Size& whole, const ir::Size& part) {
  return divides(part, whole) ? std::optional(floor_div(whole, part)) : std::nullopt;
}

std::optional<Dimension> last_axis_of(const ir::Value& value) {
  const int64_t extent = value.shape().back().constant().value_or(0);
  return extent > 1 ? std::optional(Dimension{value.rank() - 1, extent}) : std::nullopt;
}

// Each `along` links the inputs to a dimension of the result, or says that the op cannot be split there.
class Splitter {
 public:
  Splitter(const ir::Node& node, const Dimension& dimension)
      : node_(node),
        shape_(node.output()->shape()),
        axis_(dimension.axis),
        extent_(dimension.extent),
        outer_(dimension.outer),
        back_(shape_.size() - 1 - axis_),
        positions_(ir::all_axes(node.inputs().size())),
        split_{.dimension = dimension, .links = std::vector<std::optional<Link>>(node.inputs().size())} {}

  template <class... Ops>
  std::optional<Split> along_result() {
    const bool is_split = ((node_.op().as<Ops>() && along(*node_.op().as<Ops>())) || ...);
    return is_split ? std::optional(split_) : std::nullopt;
  }

  std::optional<Split> along_depth(const ir::MatMul& op) {
    // Activations are rounded, and rotated, in blocks that count from the start of K.
    split_.unit = std::lcm(op.rotated ? ir::kRotationBlock : 1,
                           std::max<int64_t>(op.rounding_block(ir::types_of(node_.inputs())), 1));
    const bool is_split = link_operand(op.a, op.left<int64_t>(positions_), 0) &&
                          link_operand(op.b, op.right<int64_t>(positions_), 1);
    return is_split && split_.links[0] && split_.links[1] ? std::optional(split_) : std::nullopt;
  }

 private:
  const ir::Shape& shape_of(size_t input) const { return node_.input(input)->shape(); }

  bool link(size_t input, const Link& to) {
    split_.links[input] = to;
    return true;
  }

  bool link_axis(size_t input, size_t axis) { return link(input, {{axis, extent_, outer_}}); }

  // By NumPy's rules, with axes counted from the last. A size that only a run knows might be 1 or not.
  bool link_broadcast(size_t input, size_t back) {
    const ir::Shape& shape = shape_of(input);
    if (back >= shape.size()) return true;
    const size_t axis = shape.size() - 1 - back;
    return shape[axis] == outer_ * extent_ ? link_axis(input, axis) : shape[axis] == 1;
  }

  bool link_all_from(size_t first) {
    return std::ranges::all_of(std::span(positions_).subspan(first),
                               [&](size_t input) { return link_broadcast(input, back_); });
  }

  bool link_operand(const ir::Encoding& encoding, const ir::Parts<int64_t>& inputs, size_t back) {
    if (!link_broadcast(inputs.codes, back)) return false;
    const std::optional<Link> codes = split_.links[inputs.codes];
    const int64_t block = encoding.has_scale ? encoding.block_from_end(back) : ir::Encoding::kWhole;
    if (!codes || block == ir::Encoding::kWhole) return true;
    if (outer_ != 1 && extent_ % block != 0) return false;
    split_.unit = std::lcm(split_.unit, block);
    const Link blocks{.dimension = {codes->dimension.axis, ceil_div(extent_, block), outer_},
                      .divisor = block};
    if (encoding.has_zero_point && !shape_of(inputs.zero_point).empty()) link(inputs.zero_point, blocks);
    return link(inputs.scale, blocks);
  }

  bool along(const ir::Elementwise& /*op*/) { return link_all_from(0); }
  bool along(const ir::Map& /*op*/) { return link_all_from(0); }
  bool along(const ir::Broadcast& /*op*/) { return link_all_from(0); }
  bool along(const ir::Softmax& /*op*/) { return back_ > 0 && link_all_from(0); }
  bool along(const ir::Rotary& /*op*/) { return back_ > 0 && link_all_from(0); }
  bool along(const ir::Normalize& /*op*/) { return back_ > 0 && link_all_from(0); }
  bool along(const ir::Reduce& op) { return !std::ranges::contains(op.axes, axis_) && link_all_from(0); }
  bool along(const ir::CumulativeSum& op) { return std::cmp_not_equal(op.axis, axis_) && link_all_from(0); }
  bool along(const ir::Concat& op) { return std::cmp_not_equal(op.axis, axis_) && link_all_from(0); }
  bool along(const ir::Transpose& op) { return link_axis(0, op.permutation[axis_]); }
  bool along(const ir::Dequantize& op) {
    return link_operand(op.encoding, op.operand<int64_t>(positions_), back_);
  }

  bool along(const ir::Slice& op) {
    if (std::cmp_not_equal(op.axis, axis_)) return link_axis(0, axis_);
    const std::optional<int64_t> start = op.start.constant();
    const std::optional<int64_t> extent = shape_of(0)[axis_].constant();
    return op.step == 1 && outer_ == 1 && start && extent &&
           link(0, {.dimension = {axis_, *extent}, .offset = *start});
  }

  // A table stays whole, since a rank touches only the entries that it looks up.
  bool along(const ir::Gather& op) {
    if (node_.input(0)->constant()) return false;
    if (std::cmp_less(axis_, op.axis)) return link_axis(0, axis_);
    return axis_ >= op.axis + shape_of(1).size() && link_broadcast(0, back_);
  }

  bool along(const ir::MatMul& op) {
    return (back_ == 0 || link_operand(op.a, op.left<int64_t>(positions_), back_)) &&
           (back_ == 1 || link_operand(op.b, op.right<int64_t>(positions_), back_)) &&
           link_all_from(op.operand_count());
  }

  bool along(const ir::Attention& /*op*/) {
    if (back_ == 0) return link_broadcast(2, 0);
    return back_ == 1 ? link_broadcast(0, 1) && link_all_from(ir::Attention::kOperands) : link_all_from(0);
  }

  // A rank then reads and writes only its own heads of the pools.
  bool along(const ir::PagedAttention& /*op*/) {
    using enum ir::PagedAttention::Input;
    if (axis_ == 2) return link_axis(kQueries, 2);
    return axis_ == 1 && link_axis(kQueries, 1) && link_axis(kKeys, 1) && link_axis(kValues, 1) &&
           link_axis(kKeyPool, 0) && link_axis(kValuePool, 0);
  }

  // The input's dimension must start at the same place in row-major order. The counts of elements agree, so
  // either what lies inside it or what lies outside it can show that.
  bool along(const ir::Reshape& /*op*/) {
    const std::span<const ir::Size> from = shape_of(0);
    const ir::Size inside = extent_ * ir::product(std::span(shape_).subspan(axis_ + 1));
    const ir::Size outside = outer_ * ir::product(std::span(shape_).first(axis_));
    for (size_t axis = 0; axis < from.size(); ++axis) {
      const auto within_axis = [&](const ir::Size& factor) { return quotient(from[axis], factor); };
      const std::optional<ir::Size> size = quotient(inside, ir::product(from.subspan(axis + 1))).or_else([&] {
        return quotient(outside, ir::product(from.first(axis))).and_then(within_axis);
      });
      const int64_t extent = size ? size->constant().value_or(0) : 0;
      const std::optional<ir::Size> outer = within_axis(extent);
      if (extent < 2 || !outer) continue;
      const int64_t common = std::gcd(extent, extent_);
      split_.unit = extent_ / common;
      return link(0, {{axis, extent, *outer}, extent / common, split_.unit});
    }
    return false;
  }

  const ir::Node& node_;
  const ir::Shape& shape_;
  size_t axis_;
  int64_t extent_;
  ir::Size outer_;
  size_t back_;
  ir::Axes positions_;
  Split split_;
};

}  // namespace

Interval Link::follow(Interval part) const {
  return {offset + part.begin / divisor * multiplier, offset + ceil_div(part.end, divisor) * multiplier};
}

int64_t Link::unit_for(int64_t unit) const { return unit / std::gcd(unit, multiplier) * divisor; }

Interval Split::widen(Interval wanted) const {
  return {wanted.begin / unit * unit, std::min(round_up(wanted.end, unit), dimension.extent)};
}

std::optional<Split> split_result(const ir::Node& node, const Dimension& dimension) {
  return Splitter(node, dimension)
      .along_result<ir::Attention, ir::Broadcast, ir::Concat, ir::CumulativeSum, ir::Dequantize,
                    ir::Elementwise, ir::Gather, ir::Map, ir::MatMul, ir::Normalize, ir::PagedAttention,
                    ir::Reduce, ir::Reshape, ir::Rotary, ir::Slice, ir::Softmax, ir::Transpose>();
}

ir::Op op_for_part(const ir::Node& node, const Dimension& dimension, int64_t size) {
  const ir::Shape shape = dimension.narrowed(node.output()->shape(), size);
  const auto* slice = node.op().as<ir::Slice>();
  if (slice && std::cmp_equal(slice->axis, dimension.axis)) return ir::Slice{slice->axis, 0, size};
  if (node.op().as<ir::Reshape>()) return ir::Reshape{shape};
  if (node.op().as<ir::Broadcast>()) return ir::Broadcast{shape};
  return node.op();
}

std::optional<Split> split_columns(const ir::Node& matmul) {
  return last_axis_of(*matmul.output()).and_then([&](const Dimension& columns) {
    return split_result(matmul, columns);
  });
}

std::optional<Split> split_depth(const ir::Node& matmul) {
  return last_axis_of(*matmul.input(0)).and_then([&](const Dimension& depth) {
    return Splitter(matmul, depth).along_depth(*matmul.op().as<ir::MatMul>());
  });
}

}  // namespace tilefuse::passes
