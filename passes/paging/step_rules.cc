// What each op that masks and positions are made of gives at one index, in terms of its inputs.
#include <ranges>

#include "ir/ops/elementwise.h"
#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"
#include "ir/ops/reductions.h"
#include "ir/ops/selection.h"
#include "ir/ops/spatial.h"
#include "ir/ops/views.h"
#include "passes/paging/step.h"

namespace tilefuse::passes {
namespace {

using ir::Function;

Index part_of(const Index& index, size_t begin, size_t end) {
  return {index.begin() + begin, index.begin() + end};
}

Index joined(Index front, const Index& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Index with(Index index, size_t axis, const Affine& position) {
  index[axis] = position;
  return index;
}

class Rules {
 public:
  Rules(Step& step, const ir::Node& node, const Index& index)
      : step_(step), cells_(step.cells()), node_(node), index_(index), type_(node.output()->element()) {}

  template <class Op, class... Others>
  Element of_one_of() {
    if (const Op* op = node_.op().as<Op>()) return of(*op);
    if constexpr (sizeof...(Others) > 0) return of_one_of<Others...>();
    refuse();
  }

 private:
  [[noreturn]] void refuse() const {
    throw Unproved(
        fmt::format("the {} in {} cannot be followed", node_.op().name(), ir::describe(node_.origins)));
  }
  Element input(size_t operand, const Index& index) { return step_.element(node_.input(operand), index); }
  Affine length(size_t operand, size_t axis) { return step_.size(node_.input(operand)->shape()[axis]); }

  Element of(const ir::Iota& /*op*/) { return Element::of(cells_, type_, index_[0]); }

  Element of(const ir::Sizes& op) {
    const auto position = static_cast<size_t>(cells_.pin(flattened(index_, step_.shape(node_.output()))));
    if (position >= op.elements.size()) throw StepFails("an index is out of range");
    return Element::of(cells_, type_, step_.size(op.elements[position]));
  }

  Element of(const ir::Elementwise& op) {
    return of(ir::Map{*ir::program_of(op, ir::types_of(node_.inputs()))});
  }

  Element of(const ir::Map& op) {
    const auto operand = [&](int number) {
      return step_.broadcast_element(node_.input(number), node_.output()->shape(), index_);
    };
    if (op.program.empty()) return operand(0);
    return *Registers(cells_, op.program, operand,
                      step_.irregular())[static_cast<ir::Register>(op.program.instructions().size() - 1)];
  }

  Element of(const ir::Broadcast& /*op*/) {
    return step_.broadcast_element(node_.input(0), node_.output()->shape(), index_);
  }

  Element of(const ir::Transpose& op) {
    Index source(index_.size());
    for (const auto [axis, position] : std::views::zip(op.permutation, index_)) source[axis] = position;
    return input(0, source);
  }

  Element of(const ir::Slice& op) {
    return input(0, with(index_, op.axis, step_.size(op.start) + index_[op.axis] * op.step));
  }

  // The axes at either end that both shapes have keep their index, since a flat one would not be affine.
  Element of(const ir::Reshape& /*op*/) {
    const Index from = step_.shape(node_.input(0));
    const Index to = step_.shape(node_.output());
    Index source(from.size());
    size_t from_begin = 0;
    size_t to_begin = 0;
    size_t from_end = from.size();
    size_t to_end = to.size();
    while (from_begin < from_end && to_begin < to_end) {
      // Sizes that are equal as formulas are tried first, since asking the cell may split it.
      const bool starts_alike = from[from_begin] == to[to_begin];
      if (!starts_alike && from[from_end - 1] == to[to_end - 1]) {
        source[--from_end] = index_[--to_end];
      } else if (!starts_alike && cells_.equal(from[from_begin], 1)) {
        ++from_begin;
      } else if (!starts_alike && cells_.equal(to[to_begin], 1)) {
        ++to_begin;
      } else if (cells_.equal(from[from_begin], to[to_begin])) {
        source[from_begin++] = index_[to_begin++];
      } else {
        break;
      }
    }
    Affine flat = flattened(part_of(index_, to_begin, to_end), part_of(to, to_begin, to_end));
    for (size_t axis = from_end; axis-- > from_begin + 1;) {
      if (cells_.at_most(from[axis], 0)) throw StepFails("it reads an empty tensor");
      const ir::Integer length = cells_.pin(from[axis]);
      const Affine outer = cells_.floor_div(flat, length);
      source[axis] = std::exchange(flat, outer) - outer * length;
    }
    if (from_begin < from_end) source[from_begin] = flat;
    return input(0, source);
  }

  Affine flattened(const Index& index, const Index& shape) {
    Affine flat;
    for (const auto [position, length] : std::views::zip(index, shape))
      flat = cells_.multiply(flat, length) + position;
    return flat;
  }

  Element of(const ir::Concat& op) {
    Affine position = index_[op.axis];
    size_t operand = 0;
    for (; operand + 1 < node_.inputs().size() && cells_.at_most(length(operand, op.axis), position);
         ++operand)
      position = position - length(operand, op.axis);
    return input(operand, with(index_, op.axis, position));
  }

  Element of(const ir::Pad& op) {
    if (op.padding != ir::Padding::kConstant) refuse();
    Index source = index_;
    for (size_t axis = 0; axis < source.size(); ++axis) {
      source[axis] = source[axis] - step_.size(op.before[axis]);
      if (!cells_.at_most(0, source[axis]) || cells_.at_most(length(0, axis), source[axis]))
        return input(1, {});
    }
    return input(0, source);
  }

  Element of(const ir::Gather& op) {
    const size_t end = op.axis + node_.input(1)->rank();
    Index source = part_of(index_, 0, op.axis);
    const Element position = input(1, part_of(index_, op.axis, end));
    const ir::Tensor* table = position.is_term() ? node_.input(0)->constant() : nullptr;
    source.push_back(table ? 0 : step_.resolve_index(position, length(0, op.axis)));
    source = joined(source, part_of(index_, end, index_.size()));
    if (!table) return input(0, source);

    ir::Extents start;
    for (const Affine& coordinate : source) start.push_back(static_cast<int64_t>(cells_.pin(coordinate)));
    ir::TensorView line = table->moved(table->offset_of(start));
    line.shape = {table->shape[op.axis]};
    line.strides = {table->strides[op.axis]};
    return Element::entry(line, position);
  }

  Element of(const ir::GatherElements& op) {
    return input(0, with(index_, op.axis, step_.resolve_index(input(1, index_), length(0, op.axis))));
  }

  // The position in the data's `axis` that one coordinate of a tuple of indices names.
  Affine coordinate(const Index& tuple, size_t which, size_t axis) {
    return step_.resolve_index(input(1, joined(tuple, {which})), length(0, axis));
  }
  size_t tuple_rank() const { return node_.input(1)->rank() - 1; }
  size_t tuple_width() const { return node_.input(1)->shape().back().constant_term(); }

  Element of(const ir::GatherNd& op) {
    Index source = part_of(index_, 0, op.batch_axes);
    for (size_t which = 0; which < tuple_width(); ++which)
      source.push_back(coordinate(part_of(index_, 0, tuple_rank()), which, source.size()));
    return input(0, joined(source, part_of(index_, tuple_rank(), index_.size())));
  }

  Element of(const ir::ScatterNd& op) {
    if (op.combine != Function::kCast) refuse();
    const std::optional<Element> update = last_update({});
    return update ? *update : input(0, index_);
  }

  // Of the updates whose own index starts with `tuple`, the last that lands on this element.
  std::optional<Element> last_update(const Index& tuple) {
    if (tuple.size() == tuple_rank()) {
      for (size_t axis = 0; axis < tuple_width(); ++axis) {
        if (!cells_.equal(coordinate(tuple, axis, axis), index_[axis])) return std::nullopt;
      }
      return input(2, joined(tuple, part_of(index_, tuple_width(), index_.size())));
    }
    std::optional<Element> last;
    step_.sweep(0, length(1, tuple.size()) - 1, [&](const Affine& position) {
      if (const auto update = last_update(joined(tuple, {cells_.simplified(position)})))
        last = ends_of(*update).back();
    });
    return last;
  }

  // An element at the first and the last point of the innermost run.
  std::array<Element, 2> ends_of(const Element& element) {
    if (!element.varies()) return {element, element};
    return {Element::of(cells_, element.type(), cells_.at_first(element.number())),
            Element::of(cells_, element.type(), cells_.at_last(element.number()))};
  }

  Element of(const ir::Reduce& op) { return reduced(op.reduction, op.axes, index_); }

  Element reduced(ir::Reduction reduction, std::span<const int64_t> axes, const Index& index) {
    if (axes.empty()) return input(0, index);
    return combined(reduction, length(0, axes.front()) - 1, [&](const Affine& position) {
      return reduced(reduction, axes.subspan(1), with(index, axes.front(), position));
    });
  }

  Element of(const ir::MatMul& op) {
    if (!op.epilogue.empty() || op.operand_count() != 2) refuse();
    const size_t row = index_.size() - 2;
    const auto factor = [&](size_t operand, const Affine& k) {
      ir::Shape whole = node_.output()->shape();
      std::ranges::copy(std::span(node_.input(operand)->shape()).last(2), whole.begin() + row);
      return step_.broadcast_element(node_.input(operand), whole, with(index_, row + 1 - operand, k));
    };
    const auto product = [&](const Affine& k) {
      return apply(cells_, Function::kMul, std::array{factor(0, k), factor(1, k)}, type_);
    };
    return combined(ir::Reduction::kSum, length(0, node_.input(0)->rank() - 1) - 1, product);
  }

  // ArgMax and ArgMin. Along a run the elements rise or fall, so the first extreme is at one of its ends.
  Element of(const ir::TopPositions& op) {
    if (op.count != 1) refuse();
    std::optional<std::pair<Affine, Affine>> best;  // The element, and its position.
    step_.sweep(0, length(0, index_.size() - 1) - 1, [&](const Affine& position) {
      const std::optional<Affine> element = input(0, with(index_, index_.size() - 1, position)).whole();
      if (!element) refuse();
      const Affine merit = op.largest ? *element : -*element;
      for (const auto& end : {std::pair(cells_.at_first(merit), cells_.at_first(position)),
                              std::pair(cells_.at_last(merit), cells_.at_last(position))}) {
        if (!best || !cells_.at_most(end.first, best->first)) best = end;
      }
    });
    if (!best) throw StepFails("it reads an empty tensor");
    return Element::of(cells_, type_, best->second);
  }

  Element of(const ir::CumulativeSum& op) { return accumulated(ir::Reduction::kSum, op); }
  Element of(const ir::CumulativeProduct& op) { return accumulated(ir::Reduction::kProduct, op); }

  Element accumulated(ir::Reduction reduction, const auto& op) {
    return combined(reduction, index_[op.axis] - op.exclusive,
                    [&](const Affine& position) { return input(0, with(index_, op.axis, position)); });
  }

  // The elements from 0 to `last`, a run at a time.
  Element combined(ir::Reduction reduction, const Affine& last,
                   const std::function<Element(const Affine&)>& element_at) {
    if (reduction == ir::Reduction::kMean) refuse();
    const auto [function, identity] = ir::monoid_of(reduction, type_);
    std::optional<Element> total;
    const auto include = [&](const Element& part) {
      total = total ? apply(cells_, function, std::array{*total, part}, type_) : part;
      // Floats are summed in any order, which gives one answer only if no partial sum is rounded.
      if (is_float(type_) && reduction == ir::Reduction::kSum && !is_small_count(*total)) refuse();
    };
    step_.sweep(0, last, [&](const Affine& position) {
      const auto [front, back] = ends_of(element_at(position));
      if (reduction == ir::Reduction::kSum) {
        if (is_float(type_) && !(is_small_count(front) && is_small_count(back))) refuse();
        const Affine count = cells_.at_last(position) - cells_.at_first(position) + 1;
        return include(Element::of(
            cells_, type_, cells_.floor_div(cells_.multiply(front.number() + back.number(), count), 2)));
      }
      const auto is_bit = [&](int bit) { return front.whole() == bit && back.whole() == bit; };
      if (reduction == ir::Reduction::kProduct && !is_bit(0) && !is_bit(1)) refuse();
      include(front);
      include(back);
    });
    return total.value_or(Element(type_, identity));
  }

  // Whether it is a whole number from 0 on, and so is every one up to it in its type.
  bool is_small_count(const Element& element) {
    const std::optional<Affine> number = element.whole();
    return number && cells_.at_most(0, *number) &&
           cells_.at_most(*number, Element::exact_range(type_).second - 1);
  }

  Step& step_;
  Cells& cells_;
  const ir::Node& node_;
  const Index& index_;
  ElementType type_;
};

}  // namespace

Element element_of_result(Step& step, const ir::Node& node, const Index& index) {
  return Rules(step, node, index)
      .of_one_of<ir::Elementwise, ir::Map, ir::Reshape, ir::Broadcast, ir::Transpose, ir::Slice, ir::Iota,
                 ir::Sizes, ir::Concat, ir::Pad, ir::Gather, ir::GatherElements, ir::GatherNd, ir::ScatterNd,
                 ir::Reduce, ir::CumulativeSum, ir::CumulativeProduct, ir::MatMul, ir::TopPositions>();
}

}  // namespace tilefuse::passes
