#include "ir/graph/folding.h"

#include <algorithm>

#include "ir/graph/interpreter.h"
#include "ir/ops/collective.h"
#include "ir/ops/control.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/quantized.h"
#include "ir/ops/random.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"
#include "ir/sizes/simplify.h"
#include "support/error.h"

namespace tilefuse::ir {
namespace {

using Elements = std::vector<Size>;

// Narrower integers wrap, and sizes do not. Exporters do narrow sizes to int32, so those are checked to fit.
bool is_trackable(const Type& type) {
  const std::optional<int64_t> count = type.count().constant();
  return fixed(type.shape) && count <= kMaxTrackedElements &&
         (type.element == ElementType::kInt64 || type.element == ElementType::kInt32 ||
          type.element == ElementType::kBool);
}

bool has_symbolic_attribute(const Op& op) { return symbol_count(op.attributes()) > 0; }

// ONNX divides towards zero, which is the floor only where both sides have one sign.
std::optional<Size> truncated_div(const Size& a, const Size& b) {
  if (b == 0 || !provably_at_most(0, b)) return std::nullopt;
  if (provably_at_most(0, a)) return simplified_floor_div(a, b);
  return floor_div(simplified_max(a, 0), b) - floor_div(simplified_max(-a, 0), b);
}

std::optional<Size> apply_to_sizes(const Elementwise& op, const Size& a, const Size& b, const Size& c) {
  switch (op.function) {
    using enum Function;
    case kCast: return op.target == ElementType::kBool ? 1 - is_equal(a, 0) : a;
    case kSelect: return a.constant() ? (a == 0 ? c : b) : a * b + (1 - a) * c;
    case kAdd: return a + b;
    case kSub: return a - b;
    case kMul:
    case kAnd: return a * b;
    case kDiv: return truncated_div(a, b);
    case kMod: return b == 0 ? std::nullopt : std::optional(a - simplified_floor_div(a, b) * b);
    case kRemainder:
      return truncated_div(a, b).transform([&](const Size& quotient) { return a - quotient * b; });
    case kMin: return simplified_min(a, b);
    case kMax:
    case kOr: return simplified_max(a, b);
    case kNeg: return -a;
    case kAbs: return simplified_max(a, -a);
    case kEqual: return 1 - simplified_is_less(a, b) - simplified_is_less(b, a);
    case kLess: return simplified_is_less(a, b);
    case kLessOrEqual: return 1 - simplified_is_less(b, a);
    case kNot: return 1 - a;
    default: return std::nullopt;
  }
}

// Stands for tensors of sizes by tensors of positions in one table. The plain `evaluate` of any op that
// only moves elements about can then move sizes.
class SizeTable {
 public:
  std::optional<Tensor> intern(const Value& value) {
    const std::optional<Elements> elements = known_sizes(value);
    if (!elements) return std::nullopt;
    Tensor positions = Tensor::allocate(ElementType::kInt64, evaluate(value.shape(), {}));
    auto element = elements->begin();
    for_each_index(positions.shape, [&](const Extents& index) {
      positions.set(index, Scalar::integer(std::ssize(sizes_)));
      sizes_.push_back(*element++);
    });
    return positions;
  }

  const Size& at(const TensorView& positions, const Extents& index) const {
    return sizes_[static_cast<size_t>(positions.get(index).as_integer())];
  }

 private:
  Elements sizes_;
};

std::optional<Elements> fold_arithmetic(const Elementwise& op, const SizeTable& table,
                                        std::span<const Tensor> inputs, const Extents& shape) {
  Elements elements;
  for (int64_t position = 0; position < shape.product(); ++position) {
    std::array<Size, kMaxArity> operands;
    for (size_t i = 0; i < inputs.size(); ++i) {
      operands[i] = table.at(inputs[i].broadcast_to(shape), index_at(shape, position));
    }
    const std::optional<Size> element = apply_to_sizes(op, operands[0], operands[1], operands[2]);
    if (!element) return std::nullopt;
    elements.push_back(*element);
  }
  return elements;
}

std::optional<Elements> fold_reduction(const Reduce& op, const Node& node) {
  const Elements elements = known_sizes(*node.input(0)).value_or(Elements());
  if (elements.empty() || node.output()->type().count() != 1 || op.reduction == Reduction::kMean)
    return std::nullopt;
  const Elementwise combine{monoid_of(op.reduction, ElementType::kInt64).combine};
  Size total = elements.front();
  for (const Size& next : std::span(elements).subspan(1))
    total = apply_to_sizes(combine, total, next, 0).value();
  return Elements{total};
}

std::optional<Elements> fold_sizes(const Node& node) {
  const Op& op = node.op();
  SizeTable table;
  std::vector<Tensor> inputs;
  for (const Value* input : node.inputs()) {
    std::optional<Tensor> positions = table.intern(*input);
    if (!positions) return std::nullopt;
    inputs.push_back(std::move(*positions));
  }

  const Extents shape = evaluate(node.output()->shape(), {});
  if (const auto* elementwise = op.as<Elementwise>())
    return fold_arithmetic(*elementwise, table, inputs, shape);
  if (const auto* reduce = op.as<Reduce>()) return fold_reduction(*reduce, node);
  if (op.as<Gather>() && node.input(1)->constant()) {
    inputs[1] = *node.input(1)->constant();
  } else if (!op.is_view() && !op.as<Concat>()) {
    return std::nullopt;
  }

  const std::array<Tensor, 1> moved{Tensor::allocate(ElementType::kInt64, shape)};
  op.evaluate({std::vector<TensorView>(inputs.begin(), inputs.end()), std::array<TensorView, 1>{moved[0]}});
  Elements elements;
  for_each_index(shape, [&](const Extents& index) { elements.push_back(table.at(moved[0], index)); });
  return elements;
}

// Integers wrap where sizes overflow, so such a node is left to the run.
std::optional<Elements> try_to_fold_sizes(const Node& node) {
  try {
    return fold_sizes(node);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kOutOfMemory) throw;
    return std::nullopt;
  }
}

// Transposing or slicing a weight only changes its strides.
std::optional<Tensor> fold_view(const Node& node) {
  if (!node.op().is_view()) return std::nullopt;
  const Tensor& input = *node.input(0)->constant();
  const std::optional<Layout> layout =
      node.op().view(node.input(0)->type(), {input.bit / bits_of(input.type), shape_of(input.strides)});
  if (!layout) return std::nullopt;
  return Tensor{layout->bind(node.output()->type(), {}, input.data), input.owner};
}

}  // namespace

std::optional<std::vector<Size>> known_sizes(const Value& value) {
  if (const auto* sizes = value.producer_as<Sizes>()) return sizes->elements;
  const Tensor* constant = value.constant();
  if (!constant || !is_trackable(value.type())) return std::nullopt;
  Elements elements;
  for_each_index(constant->shape, [&](const Extents& index) {
    elements.emplace_back(static_cast<int64_t>(constant->get(index).as_integer()));
  });
  return elements;
}

Value* add_sizes(Graph& graph, const Type& type, std::vector<Size> elements, const Origins& origins) {
  const Op op = Sizes{type.element, type.shape, std::move(elements)};
  if (has_symbolic_attribute(op)) return graph.add(op, {}, origins);
  const Tensor constant = Tensor::allocate(type.element, evaluate(type.shape, {}));
  op.evaluate({{}, std::array<TensorView, 1>{constant}});
  return graph.add_constant(constant);
}

Value* fold(Graph& graph, const Node& node, int64_t max_bytes) {
  const Type& type = node.output()->type();
  const auto is_known = [](const Value* input) { return input->constant() || input->producer_as<Sizes>(); };
  if (node.outputs().size() != 1 || !fixed(type.shape) || !std::ranges::all_of(node.inputs(), is_known) ||
      has_symbolic_attribute(node.op()) || is_collective(node.op()) || is_control(node.op()) ||
      node.op().as<Random>()) {
    return nullptr;
  }

  if (std::ranges::all_of(node.inputs(), &Value::constant)) {
    if (type.bytes().constant_term() > max_bytes || (node.op().as<Dequantize>() && is_kept_as_codes(type)))
      return nullptr;
    if (std::optional<Tensor> view = fold_view(node)) return graph.add_constant(std::move(*view));
    std::vector<TensorView> inputs;
    for (const Value* input : node.inputs()) inputs.push_back(*input->constant());
    return graph.add_constant(evaluate_node(node, inputs, {}).front());
  }

  std::optional<Elements> elements = is_trackable(type) ? try_to_fold_sizes(node) : std::nullopt;
  if (!elements) return nullptr;
  if (type.element == ElementType::kInt32) {
    Inference inference({}, node.origins, graph.signature().checks);
    for (const Size& element : *elements) {
      if (element.constant()) continue;
      inference.require_at_most(max(element, -element), INT32_MAX,
                                "int32 arithmetic on a size may not overflow");
    }
  }
  return add_sizes(graph, type, std::move(*elements), node.origins);
}

}  // namespace tilefuse::ir
