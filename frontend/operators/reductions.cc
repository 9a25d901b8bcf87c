// Reductions, softmax and normalization.
#include "ir/ops/reductions.h"

#include <algorithm>

#include "frontend/operators/registry.h"
#include "frontend/tensor_proto.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Function;
using ir::Reduction;
using ir::Value;

// `axes_input_since` is the opset in which the operator's axes turned from an attribute into an input.
Value* reduce(NodeView& node, Value* input, Reduction reduction, int64_t axes_input_since = 18) {
  ir::Axes axes = resolve_axes(node.list("axes", axes_input_since, 1).value_or(ir::Shape()), input->rank());
  const bool keeps_axes = node.flag("keepdims", true);
  const bool empty_means_none = node.flag("noop_with_empty_axes");
  if (axes.empty() && empty_means_none) return input;
  if (axes.empty()) axes = ir::all_axes(input->rank());
  std::ranges::sort(axes);

  Value* result = node.add(ir::Reduce{reduction, axes}, {input});
  ir::Shape shape;
  for (int64_t axis = 0; axis < std::ssize(result->shape()); ++axis) {
    if (keeps_axes || !std::ranges::contains(axes, axis)) shape.push_back(result->shape()[axis]);
  }
  return node.reshape(result, shape);
}

OperatorImporter reduction_of(Reduction reduction, int64_t axes_input_since = 18) {
  return [=](NodeView& node) { return reduce(node, node.input(0), reduction, axes_input_since); };
}

Value* sum_of_squares(NodeView& node, Value* x) {
  return reduce(node, node.apply(Function::kMul, {x, x}), Reduction::kSum);
}

Results euclidean_norm(NodeView& node) {
  Value* x = node.input(0);
  Value* real = is_float(x->element()) ? x : node.cast(x, ElementType::kFloat64);
  return node.cast(node.apply(Function::kSqrt, {sum_of_squares(node, real)}), x->element());
}

Results cumulative_sum(NodeView& node) {
  Value* input = node.input(0);
  const int64_t axis = resolve_axes({require_size(node.input(1), "axis")}, input->rank()).front();
  const ir::Size length = input->shape()[axis];
  const bool backwards = node.flag("reverse");
  const auto oriented = [&](Value* value) {
    return backwards ? node.add(ir::Slice{axis, length - 1, length, -1}, {value}) : value;
  };
  return oriented(node.add(ir::CumulativeSum{axis, node.flag("exclusive")}, {oriented(input)}));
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
  if (node.output_count() == 1) return result;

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
      {"CumSum", cumulative_sum},
      {"LayerNormalization", [](NodeView& node) { return normalization(node, true); }},
      {"LogSoftmax", in_float32(log_softmax)},
      {"ReduceL1",
       [](NodeView& node) {
         return reduce(node, node.apply(Function::kAbs, {node.input(0)}), Reduction::kSum);
       }},
      {"ReduceL2", in_float32(euclidean_norm)},
      {"ReduceMax", reduction_of(Reduction::kMax)},
      {"ReduceMean", reduction_of(Reduction::kMean)},
      {"ReduceMin", reduction_of(Reduction::kMin)},
      {"ReduceProd", reduction_of(Reduction::kProduct)},
      {"ReduceSum", reduction_of(Reduction::kSum, 13)},
      {"ReduceSumSquare", in_float32([](NodeView& node) { return sum_of_squares(node, node.input(0)); })},
      {"RMSNormalization", [](NodeView& node) { return normalization(node, false); }},
      {"SimplifiedLayerNormalization", [](NodeView& node) { return normalization(node, false); }},
      {"Softmax", softmax},
      {"com.microsoft.SkipLayerNormalization", [](NodeView& node) { return skip_normalization(node, true); }},
      {"com.microsoft.SkipSimplifiedLayerNormalization",
       [](NodeView& node) { return skip_normalization(node, false); }},
  };
}

}  // namespace tilefuse::frontend
