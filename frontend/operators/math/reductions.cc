// Reductions, softmax and normalization.
#include "ir/ops/reductions.h"

#include <algorithm>
#include <cmath>

#include "frontend/onnx/tensor_proto.h"
#include "frontend/operators/common/runtime_axes.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Function;
using ir::Reduction;
using ir::Value;

// A reduction's input, arranged so that the axes to reduce are constants.
class Reducer {
 public:
  // `axes_input_since` is the opset in which the operator's axes turned from an attribute into an input.
  explicit Reducer(NodeView& node, int64_t axes_input_since = 18) : node_(node), input_(node.input(0)) {
    const ir::Shape listed = node.list("axes", axes_input_since, 1).value_or(ir::Shape());
    const bool takes_all = !node.flag("noop_with_empty_axes") && listed.empty();
    const ir::Shape shape = input_->shape();
    const ir::Shape flags = takes_all ? ir::Shape(shape.size(), 1) : axis_flags(node, listed, shape.size());
    // An axis that may or may not be reduced becomes two, a kept and a reduced one, of which one has size 1.
    ir::Shape split;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      result_.push_back(choose(flags[axis], 1, shape[axis]));
      if (flags[axis] != 1) split.push_back(result_.back());
      if (flags[axis] == 0) continue;
      axes_.push_back(std::ssize(split));
      split.push_back(choose(flags[axis], shape[axis], 1));
    }
    if (!are_constant(flags)) {
      split = named_extents(node, split);
      result_ = named_extents(node, result_);
    }
    input_ = node.reshape(input_, split);
    if (!node.flag("keepdims", true))
      result_ = without_flagged(node, shape, flags, takes_all ? shape.size() : listed.size());
  }

  Value* input() const { return input_; }
  const ir::Axes& axes() const { return axes_; }
  // It keeps the axes, so that the result broadcasts against the input.
  Value* reduce(Reduction reduction, Value* x) const {
    return axes_.empty() ? x : node_.add(ir::Reduce{reduction, axes_}, {x});
  }
  Value* finish(Value* reduced) const { return node_.reshape(reduced, result_); }

 private:
  NodeView& node_;
  Value* input_;
  ir::Axes axes_;
  ir::Shape result_;
};

OperatorImporter reduction_of(Reduction reduction, int64_t axes_input_since = 18) {
  return [=](NodeView& node) {
    const Reducer reducer(node, axes_input_since);
    return reducer.finish(reducer.reduce(reduction, reducer.input()));
  };
}

// finish(sum(term(x))). Integers go through float64 if there is a `finish`.
OperatorImporter sum_of(Value* (*term)(NodeView&, Value*), std::optional<Function> finish = std::nullopt) {
  return in_float32([=](NodeView& node) {
    const Reducer reducer(node);
    const ElementType type = reducer.input()->element();
    Value* x =
        finish && !is_float(type) ? node.cast(reducer.input(), ElementType::kFloat64) : reducer.input();
    Value* sum = reducer.finish(reducer.reduce(Reduction::kSum, term(node, x)));
    return finish ? node.cast(node.apply(*finish, {sum}), type) : sum;
  });
}

Value* itself(NodeView& /*node*/, Value* x) { return x; }
Value* magnitude(NodeView& node, Value* x) { return node.apply(Function::kAbs, {x}); }
Value* square(NodeView& node, Value* x) { return node.apply(Function::kMul, {x, x}); }

Results euclidean_norm(NodeView& node) {
  using enum Function;
  const Reducer reducer(node);
  const ElementType type = reducer.input()->element();
  Value* x = is_float(type) ? reducer.input() : node.cast(reducer.input(), ElementType::kFloat64);
  // Integers cannot overflow float64, and dividing them would make a whole norm inexact.
  Value* scale = is_float(type) ? safe_scale(node, x, reducer.axes()) : node.scalar(1, x);
  Value* sum = reducer.reduce(Reduction::kSum, square(node, node.apply(kDiv, {x, scale})));
  return node.cast(reducer.finish(node.apply(kMul, {node.apply(kSqrt, {sum}), scale})), type);
}

Results log_sum_exp(NodeView& node) {
  using enum Function;
  const Reducer reducer(node);
  const ElementType type = reducer.input()->element();
  Value* x = is_float(type) ? reducer.input() : node.cast(reducer.input(), ElementType::kFloat64);
  Value* largest = reducer.reduce(Reduction::kMax, x);
  Value* is_finite = node.apply(kLess, {node.apply(kAbs, {largest}), node.scalar(INFINITY, x)});
  Value* shift = node.apply(kSelect, {is_finite, largest, node.scalar(0, x)});
  Value* sum = reducer.reduce(Reduction::kSum, node.apply(kExp, {node.apply(kSub, {x, shift})}));
  return node.cast(reducer.finish(node.apply(kAdd, {node.apply(kLog, {sum}), shift})), type);
}

template <class Op>
Results cumulative(NodeView& node) {
  const ir::Shape shape = node.input(0)->shape();
  const ir::Size given = node.size_in(node.input(1), "axis");
  Value* input =
      given.constant() ? node.input(0) : node.reshape(node.input(0), around_axis(node, shape, given));
  const int64_t axis = resolve_axis(given.constant().value_or(1), input->rank());
  const ir::Size length = input->shape()[axis];
  const bool backwards = node.flag("reverse");
  const auto oriented = [&](Value* value) {
    return backwards ? node.add(ir::Slice{axis, length - 1, length, -1}, {value}) : value;
  };
  return node.reshape(oriented(node.add(Op{axis, node.flag("exclusive")}, {oriented(input)})), shape);
}

// Applies an op that works along the last axis to all the axes from `axis` on, taken as one.
template <class RowOp>
Value* along_trailing_axes(NodeView& node, Value* input, int64_t axis, const RowOp& row_op) {
  ir::Shape rows(input->shape().begin(), input->shape().begin() + axis);
  rows.push_back(ir::product(std::span(input->shape()).subspan(axis)));
  return node.reshape(row_op(node.reshape(input, rows)), input->shape());
}

// The axis of Softmax and LogSoftmax: one axis from opset 13, and before that all from it on.
template <class RowOp>
Value* along_softmax_axis(NodeView& node, const RowOp& row_op) {
  Value* input = node.input(0);
  const int64_t axis = resolve_axis(node.integer("axis", node.opset() >= 13 ? -1 : 1), input->rank());
  if (node.opset() < 13 || axis + 1 == std::ssize(input->shape()))
    return along_trailing_axes(node, input, axis, row_op);
  ir::Transpose swap{ir::all_axes(input->rank())};
  std::swap(swap.permutation[axis], swap.permutation.back());
  return node.add(swap, {row_op(node.add(swap, {input}))});
}

Results softmax(NodeView& node) {
  return along_softmax_axis(node, [&](Value* rows) { return node.add(ir::Softmax{}, {rows}); });
}

Results log_softmax(NodeView& node) {
  return along_softmax_axis(node, [&](Value* rows) {
    const ir::Axes last{std::ssize(rows->shape()) - 1};
    Value* shifted = node.apply(Function::kSub, {rows, node.add(ir::Reduce{Reduction::kMax, last}, {rows})});
    Value* total = node.add(ir::Reduce{Reduction::kSum, last}, {node.apply(Function::kExp, {shifted})});
    return node.apply(Function::kSub, {shifted, node.apply(Function::kLog, {total})});
  });
}

Results normalization(NodeView& node, bool centered) {
  Value* input = node.input(0);
  Value* scale = node.input(1);
  const int64_t axis = resolve_axis(node.integer("axis", -1), input->rank());
  const float epsilon = node.real("epsilon", 1e-5F);
  const ElementType stash = element_type_from_onnx(node.integer("stash_type", 1));

  // Normalize works in float32 at the least, so only a wider stash type needs a cast.
  Value* work = stash == ElementType::kFloat64 ? node.cast(input, stash) : input;
  Value* normalized = along_trailing_axes(
      node, work, axis, [&](Value* rows) { return node.add(ir::Normalize{epsilon, centered}, {rows}); });
  node.require_broadcasts_to(scale, input);
  Value* result = node.apply(Function::kMul, {node.cast(normalized, scale->element()), scale});
  if (!centered) return result;
  if (Value* bias = node.optional_input(2)) {
    node.require_broadcasts_to(bias, input);
    result = node.apply(Function::kAdd, {result, bias});
  }
  if (!node.has_optional_outputs()) return result;

  ir::Axes axes = ir::all_axes(input->rank());
  axes.erase(axes.begin(), axes.begin() + axis);
  const ir::Reduce average{Reduction::kMean, axes};
  Value* stashed = node.cast(input, stash);
  Value* mean = node.add(average, {stashed});
  Value* deviation = node.apply(Function::kSub, {stashed, mean});
  Value* variance = node.add(average, {node.apply(Function::kMul, {deviation, deviation})});
  Value* root =
      node.apply(Function::kSqrt, {node.apply(Function::kAdd, {variance, node.scalar(epsilon, variance)})});
  return ir::Values{result, mean, node.apply(Function::kDiv, {node.scalar(1, root), root})};
}

// ONNX Runtime's norm of input + skip + bias, which gives that sum too. Only the centered one has a shift.
Results skip_normalization(NodeView& node, bool centered) {
  const std::optional<ElementType> half = node.widen_half_inputs();
  Value* input = node.input(0);
  const auto with = [&](Function function, Value* x, Value* parameter) {
    if (parameter) node.require_broadcasts_to(parameter, input);
    return parameter ? node.apply(function, {x, parameter}) : x;
  };
  Value* sum =
      with(Function::kAdd, with(Function::kAdd, input, node.input(1)), node.optional_input(centered ? 4 : 3));
  Value* result = with(Function::kMul, node.add(ir::Normalize{node.real("epsilon", 1e-12F), centered}, {sum}),
                       node.input(2));
  if (centered) result = with(Function::kAdd, result, node.optional_input(3));
  const ElementType type = half.value_or(input->element());
  return ir::Values{node.cast(result, type), nullptr, nullptr, node.cast(sum, type)};
}

}  // namespace

OperatorTable reduction_operators() {
  return {
      {"CumProd", cumulative<ir::CumulativeProduct>},
      {"CumSum", cumulative<ir::CumulativeSum>},
      {"LayerNormalization", [](NodeView& node) { return normalization(node, true); }},
      {"LogSoftmax", in_float32(log_softmax)},
      {"ReduceL1", sum_of(magnitude)},
      {"ReduceL2", in_float32(euclidean_norm)},
      {"ReduceLogSum", sum_of(itself, Function::kLog)},
      {"ReduceLogSumExp", in_float32(log_sum_exp)},
      {"ReduceMax", reduction_of(Reduction::kMax)},
      {"ReduceMean", reduction_of(Reduction::kMean)},
      {"ReduceMin", reduction_of(Reduction::kMin)},
      {"ReduceProd", reduction_of(Reduction::kProduct)},
      {"ReduceSum", reduction_of(Reduction::kSum, 13)},
      {"ReduceSumSquare", sum_of(square)},
      {"RMSNormalization", [](NodeView& node) { return normalization(node, false); }},
      {"SimplifiedLayerNormalization", [](NodeView& node) { return normalization(node, false); }},
      {"Softmax", softmax},
      {"com.microsoft.SkipLayerNormalization", [](NodeView& node) { return skip_normalization(node, true); }},
      {"com.microsoft.SkipSimplifiedLayerNormalization",
       [](NodeView& node) { return skip_normalization(node, false); }},
  };
}

}  // namespace tilefuse::frontend
