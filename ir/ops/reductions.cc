#include "ir/ops/reductions.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "ir/ops/elementwise.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ir {
namespace {

constexpr std::array<std::string_view, 5> kReductionNames{"sum", "mean", "product", "min", "max"};
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The lowest or the highest value of a type.
Scalar extreme(ElementType type, bool highest) {
  if (is_float(type) && bits_of(type) > 8) return Scalar::real(highest ? kInfinity : -kInfinity);
  return highest ? largest_of(type) : lowest_of(type);
}

Type require_float_rows(const Type& input) {
  if (!is_float(input.element) || input.rank() == 0) {
    fail(ErrorKind::kInvalidModel, "it needs floats with at least one axis, not {}", input);
  }
  return input;
}

// Calls `transform` on each row along the last axis, as doubles, and stores what it leaves there.
template <class Transform>
void transform_rows(const TensorView& input, const TensorView& output, const Transform& transform) {
  if (input.count() == 0) return;
  std::vector<double> row(input.shape.back());
  const TensorView wide = TensorView::dense(ElementType::kFloat64, {input.shape.back()}, row.data());
  for_each_index(input.shape.first(input.rank() - 1), [&](const Extents& index) {
    copy_elements(input.at(index), wide);
    transform(row);
    copy_elements(wide, output.at(index));
  });
}

void accumulate(Reduction reduction, int64_t axis, bool exclusive, const Evaluation& evaluation) {
  const TensorView& input = evaluation.inputs[0];
  if (input.count() == 0) return;
  const auto [combine, identity] = monoid_of(reduction, input.type);
  for_each_index(input.narrowed(axis, 0, 1).shape, [&](Extents index) {
    for (Scalar total = identity; index[axis] < input.shape[axis]; ++index[axis]) {
      const Scalar before = std::exchange(total, ir::apply(combine, {total, input.get(index)}));
      evaluation.output().set(index, exclusive ? before : total);
    }
  });
}

}  // namespace

std::string_view format_as(Reduction reduction) { return kReductionNames[static_cast<size_t>(reduction)]; }

void parse(std::string_view name, Reduction& reduction) {
  const auto* found = std::ranges::find(kReductionNames, name);
  if (found == kReductionNames.end()) refuse_attribute(name);
  reduction = static_cast<Reduction>(found - kReductionNames.begin());
}

Monoid monoid_of(Reduction reduction, ElementType type) {
  switch (reduction) {
    case Reduction::kProduct: return {Function::kMul, Scalar::integer(1).cast(type)};
    case Reduction::kMin: return {Function::kMin, extreme(type, true)};
    case Reduction::kMax: return {Function::kMax, extreme(type, false)};
    default: return {Function::kAdd, Scalar::integer(0).cast(type)};
  }
}

Types Reduce::infer(Inference& inference) const {
  Type output = inference.only_input();
  if (std::ranges::adjacent_find(axes, std::greater_equal()) != axes.end()) {
    fail(ErrorKind::kInvalidModel, "the axes {} repeat or are out of order", format_list(axes));
  }
  for (const int64_t axis : axes) {
    check_axis(axis, output);
    output.shape[axis] = 1;
  }
  return {output};
}

void Reduce::evaluate(const Evaluation& evaluation) const {
  const TensorView& output = evaluation.output();
  const auto [combine, identity] = monoid_of(reduction, output.type);
  TensorView group = evaluation.inputs[0];
  for (int64_t axis = 0; axis < std::ssize(group.shape); ++axis) {
    if (!std::ranges::contains(axes, axis)) group.shape[axis] = 1;
  }
  for_each_index(output.shape, [&](const Extents& index) {
    const TensorView members = group.moved(group.offset_of(index));
    Scalar total = identity;
    for_each_index(group.shape,
                   [&](const Extents& member) { total = ir::apply(combine, {total, members.get(member)}); });
    if (reduction == Reduction::kMean)
      total = ir::apply(Function::kDiv, {total, Scalar::integer(group.count())});
    output.set(index, total);
  });
}

Types CumulativeSum::infer(Inference& inference) const {
  check_axis(axis, inference.only_input());
  return {inference.only_input()};
}

void CumulativeSum::evaluate(const Evaluation& evaluation) const {
  accumulate(Reduction::kSum, axis, exclusive, evaluation);
}

void CumulativeProduct::evaluate(const Evaluation& evaluation) const {
  accumulate(Reduction::kProduct, axis, exclusive, evaluation);
}

Types Softmax::infer(Inference& inference) const { return {require_float_rows(inference.only_input())}; }

void Softmax::evaluate(const Evaluation& evaluation) const {
  transform_rows(evaluation.inputs[0], evaluation.output(), [](std::vector<double>& row) {
    const double largest = std::ranges::max(row);
    for (double& x : row) x = std::exp(x - largest);
    const double total = std::reduce(row.begin(), row.end());
    for (double& x : row) x /= total;
  });
}

Types Normalize::infer(Inference& inference) const {
  const std::span<const Type> inputs = inference.inputs_at_least(operand_count());
  return {
      infer_epilogue(inference, epilogue, require_float_rows(inputs[0]), inputs.subspan(operand_count()))};
}

void Normalize::evaluate(const Evaluation& evaluation) const {
  const TensorView& input = evaluation.inputs[0];
  const Tensor normalized = Tensor::allocate(input.type, input.shape);
  transform_rows(input, normalized, [&](std::vector<double>& row) {
    const auto count = static_cast<double>(row.size());
    const double mean = centered ? std::reduce(row.begin(), row.end()) / count : 0;
    for (double& x : row) x -= mean;
    const double deviation =
        std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / count + epsilon);
    for (double& x : row) x /= deviation;
  });
  evaluate_epilogue(epilogue, normalized, evaluation.inputs.subspan(operand_count()), evaluation.output());
}

}  // namespace tilefuse::ir
