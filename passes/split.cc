#include "passes/split.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/ops/attention.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/quantized.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"

namespace tilefuse::passes {
namespace {

// Each `along` links the inputs to an axis of the result, or says that the op cannot be split there.
class Splitter {
 public:
  Splitter(const ir::Node& node, size_t axis, int64_t extent)
      : node_(node),
        shape_(node.output()->shape()),
        axis_(axis),
        back_(shape_.size() - 1 - axis),
        positions_(ir::all_axes(node.inputs().size())),
        split_{.extent = extent, .links = std::vector<std::optional<Link>>(node.inputs().size())} {}

  template <class... Ops>
  std::optional<Split> along_result() {
    const bool is_split = ((node_.op().as<Ops>() && along(*node_.op().as<Ops>())) || ...);
    return is_split ? std::optional(split_) : std::nullopt;
  }

  std::optional<Split> along_depth(const ir::MatMul& op) {
    // Activations are rounded, and rotated, in blocks that count from the start of K.
    split_.unit = op.rotated ? ir::kRotationBlock
                             : std::max<int64_t>(op.rounding_block(ir::types_of(node_.inputs())), 1);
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

  // By NumPy's rules, with axes counted from the last. A size that only a run knows might be 1 or not.
  bool link_broadcast(size_t input, size_t back) {
    const ir::Shape& shape = shape_of(input);
    if (back >= shape.size()) return true;
    const size_t axis = shape.size() - 1 - back;
    return shape[axis] == split_.extent ? link(input, {axis}) : shape[axis] == 1;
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
    split_.unit = std::lcm(split_.unit, block);
    const Link blocks{.axis = codes->axis, .divisor = block};
    if (encoding.has_zero_point && !shape_of(inputs.zero_point).empty()) link(inputs.zero_point, blocks);
    return link(inputs.scale, blocks);
  }

  bool along(const ir::Elementwise& /*op*/) { return link_all_from(0); }
  bool along(const ir::Map& /*op*/) { return link_all_from(0); }
  bool along(const ir::Broadcast& /*op*/) { return link_all_from(0); }
  bool along(const ir::Softmax& /*op*/) { return back_ > 0 && link_all_from(0); }
  bool along(const ir::Normalize& /*op*/) { return back_ > 0 && link_all_from(0); }
  bool along(const ir::Reduce& op) { return !std::ranges::contains(op.axes, axis_) && link_all_from(0); }
  bool along(const ir::CumulativeSum& op) { return std::cmp_not_equal(op.axis, axis_) && link_all_from(0); }
  bool along(const ir::Concat& op) { return std::cmp_not_equal(op.axis, axis_) && link_all_from(0); }
  bool along(const ir::Transpose& op) { return link(0, {static_cast<size_t>(op.permutation[axis_])}); }
  bool along(const ir::Dequantize& op) {
    return link_operand(op.encoding, op.operand<int64_t>(positions_), back_);
  }

  bool along(const ir::Slice& op) {
    if (std::cmp_not_equal(op.axis, axis_)) return link(0, {axis_});
    const std::optional<int64_t> start = op.start.constant();
    return op.step == 1 && start && shape_of(0)[axis_].constant() &&
           link(0, {.axis = axis_, .offset = *start});
  }

  // A table stays whole, since a rank touches only the entries that it looks up.
  bool along(const ir::Gather& op) {
    if (node_.input(0)->constant()) return false;
    if (std::cmp_less(axis_, op.axis)) return link(0, {axis_});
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

  // The input's axis must start at the same place in row-major order, or else hold a few repeats of one that
  // does. The counts of elements agree, so the sizes on either side of it will show that.
  bool along(const ir::Reshape& /*op*/) {
    constexpr int64_t kMostRepeats = 4;
    const std::span<const ir::Size> from = shape_of(0);
    const std::span<const ir::Size> to = shape_;
    for (int64_t repeats = 1; repeats <= kMostRepeats; ++repeats) {
      for (size_t axis = 0; axis < from.size(); ++axis) {
        const int64_t extent = from[axis].constant().value_or(0);
        if (extent <= repeats || extent % repeats != 0) continue;
        if (ir::product(from.first(axis)) * repeats != ir::product(to.first(axis_)) &&
            ir::product(from.subspan(axis)) != ir::product(to.subspan(axis_)) * repeats)
          continue;
        const int64_t period = extent / repeats;
        const int64_t common = std::gcd(period, split_.extent);
        split_.unit = split_.extent / common;
        return link(0, {axis, period / common, split_.unit, 0, repeats, period});
      }
    }
    return false;
  }

  const ir::Node& node_;
  const ir::Shape& shape_;
  size_t axis_;
  size_t back_;
  ir::Axes positions_;
  Split split_;
};

}  // namespace

std::vector<Interval> Link::pieces(Interval part) const {
  std::vector<Interval> all;
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    const int64_t start = offset + repeat * period;
    all.push_back(
        {start + part.begin / divisor * multiplier, start + ceil_div(part.end, divisor) * multiplier});
  }
  return all;
}

int64_t Link::unit_for(int64_t unit) const { return unit / std::gcd(unit, multiplier) * divisor; }

Interval Split::widen(Interval wanted) const {
  return {wanted.begin / unit * unit, std::min(round_up(wanted.end, unit), extent)};
}

std::optional<Split> split_result(const ir::Node& node, size_t axis) {
  const int64_t extent = node.output()->shape()[axis].constant().value_or(0);
  if (extent < 2) return std::nullopt;
  return Splitter(node, axis, extent)
      .along_result<ir::Attention, ir::Broadcast, ir::Concat, ir::CumulativeSum, ir::Dequantize,
                    ir::Elementwise, ir::Gather, ir::Map, ir::MatMul, ir::Normalize, ir::Reduce, ir::Reshape,
                    ir::Slice, ir::Softmax, ir::Transpose>();
}

ir::Op op_for_part(const ir::Node& node, size_t axis, int64_t size) {
  ir::Shape shape = node.output()->shape();
  shape[axis] = size;
  const auto* slice = node.op().as<ir::Slice>();
  if (slice && std::cmp_equal(slice->axis, axis)) return ir::Slice{slice->axis, 0, size};
  if (node.op().as<ir::Reshape>()) return ir::Reshape{shape};
  if (node.op().as<ir::Broadcast>()) return ir::Broadcast{shape};
  return node.op();
}

std::optional<Split> split_depth(const ir::Node& matmul) {
  const int64_t extent = matmul.input(0)->shape().back().constant().value_or(0);
  if (extent < 2) return std::nullopt;
  return Splitter(matmul, 0, extent).along_depth(*matmul.op().as<ir::MatMul>());
}

}  // namespace tilefuse::passes
