// Operators that draw random numbers. All are made of uniform draws.
#include "ir/ops/random.h"

#include <bit>
#include <numbers>

#include "frontend/operators/common/attention_heads.h"
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/reductions.h"
#include "ir/ops/selection.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Shape;
using ir::Value;
using enum ir::Function;

// A node's source of independent tensors. Without a seed, its key comes from its name.
class Draws {
 public:
  // They are float32, unless they are to serve a float64.
  Draws(NodeView& node, ElementType served, std::optional<uint64_t> seed)
      : node_(node),
        type_(served == ElementType::kFloat64 ? served : ElementType::kFloat32),
        key_(seed.value_or(0)),
        has_seed_(seed.has_value()) {
    if (has_seed_) return;
    for (const unsigned char letter : node.name()) key_ = ir::mix_bits(key_ + letter);
  }
  // For an operator whose seed is a float.
  Draws(NodeView& node, ElementType served)
      : Draws(node, served, node.optional_attribute<float>("seed").transform([](float seed) {
          return uint64_t{std::bit_cast<uint32_t>(seed)};
        })) {}

  // In [0, 1).
  Value* uniform(const Shape& shape) {
    key_ = ir::mix_bits(key_ + 1);
    return node_.add(ir::Random{type_, shape, static_cast<int64_t>(key_), !has_seed_}, {});
  }

  // Box and Muller's transform.
  Value* normal(const Shape& shape) {
    Value* below_one = uniform(shape);
    Value* logarithm = node_.apply(kLog, {node_.apply(kSub, {node_.scalar(1, below_one), below_one})});
    Value* radius = node_.apply(kSqrt, {with(node_, kMul, logarithm, -2)});
    return node_.apply(
        kMul, {radius, node_.apply(kCos, {with(node_, kMul, uniform(shape), 2 * std::numbers::pi)})});
  }

 private:
  NodeView& node_;
  ElementType type_;
  uint64_t key_;
  bool has_seed_;
};

Value* normal(NodeView& node, const ir::Type& type) {
  Value* scaled = with(node, kMul, Draws(node, type.element).normal(type.shape), node.real("scale", 1));
  return with(node, kAdd, scaled, node.real("mean", 0));
}

Value* uniform(NodeView& node, const ir::Type& type) {
  const double low = node.real("low", 0);
  Value* scaled = with(node, kMul, Draws(node, type.element).uniform(type.shape), node.real("high", 1) - low);
  return with(node, kAdd, scaled, low);
}

ir::Type from_attribute(NodeView& node) {
  const auto sizes = node.attribute<ir::Axes>("shape");
  if (std::ranges::any_of(sizes, [](int64_t size) { return size < 0; }))
    fail(ErrorKind::kInvalidModel, "its shape has a negative size");
  return {ElementType::kFloat32, {sizes.begin(), sizes.end()}};
}

ir::Type like_input(NodeView& node) { return node.input(0)->type(); }

OperatorImporter drawing(Value* (*draw)(NodeView&, const ir::Type&), ir::Type (*type_of)(NodeView&)) {
  return [=](NodeView& node) {
    ir::Type type = type_of(node);
    type.element = type_attribute(node, "dtype").value_or(type.element);
    if (!is_float(type.element)) fail(ErrorKind::kInvalidModel, "it draws floats, not {}", type.element);
    return node.cast(draw(node, type), type.element);
  };
}

Results bernoulli(NodeView& node) {
  Value* chance = node.input(0);
  require_floats(chance, "probabilities");
  Value* drawn = Draws(node, chance->element()).uniform(chance->shape());
  return node.cast(node.apply(kLess, {drawn, node.cast(chance, drawn->element())}),
                   type_attribute(node, "dtype").value_or(chance->element()));
}

// Null if it is known that the node does not train, and otherwise the share of elements that it drops.
Value* dropout_ratio(NodeView& node) {
  const auto constant = [&](float number) {
    return node.constant(ir::Tensor::scalar(ElementType::kFloat32, ir::Scalar::real(number)));
  };
  if (node.opset() < 12) {
    const float ratio = node.real("ratio", 0.5F);
    return node.opset() < 7 && !node.flag("is_test") ? constant(ratio) : nullptr;
  }
  Value* given = node.optional_input(1);
  Value* trains = node.optional_input(2);
  if (!trains || trains->scalar() == 0) return nullptr;
  if (given) require_floats(given, "ratio");
  Value* ratio = given ? node.reshape(given, {}) : constant(0.5F);
  return node.apply(kSelect, {node.reshape(trains, {}), ratio, node.scalar(0, ratio)});
}

Results dropout(NodeView& node) {
  Value* x = node.input(0);
  Draws draws(node, x->element(), node.optional_attribute<int64_t>("seed"));
  const ElementType mask_type = node.opset() >= 10 ? ElementType::kBool : x->element();
  Value* ratio = dropout_ratio(node);
  const std::optional<double> known = ratio ? ratio->scalar() : 0;
  if (known == 0) {
    Value* kept = node.constant(ir::Tensor::scalar(mask_type, ir::Scalar::integer(1)));
    return ir::Values{x, node.add(ir::Broadcast{x->shape()}, {kept})};
  }
  require_floats(x, "input");
  Value* drawn = draws.uniform(x->shape());
  ratio = node.cast(ratio, drawn->element());
  Value* is_valid = node.apply(
      kAnd, {node.apply(kLessOrEqual, {node.scalar(0, ratio), ratio}), with(node, kLess, ratio, 1)});
  node.require_equal(node.size_in(node.cast(is_valid, ElementType::kInt64), "ratio"), 1,
                     "its ratio must be at least 0, and below 1");
  Value* is_kept = node.apply(kLessOrEqual, {ratio, drawn});
  Value* factor = node.apply(
      kDiv, {node.cast(is_kept, drawn->element()), node.apply(kSub, {node.scalar(1, ratio), ratio})});
  return ir::Values{node.cast(node.apply(kMul, {node.cast(x, drawn->element()), factor}), x->element()),
                    node.cast(is_kept, mask_type)};
}

// A sample is the first class whose running share of the probability is above a uniform draw.
Results multinomial(NodeView& node) {
  Value* logits = node.input(0);
  require_floats(logits, "logits");
  require_rank(logits, "input", 2);
  const ir::Size batch = logits->shape()[0];
  const ir::Size classes = logits->shape()[1];
  const int64_t samples = node.integer("sample_size", 1);
  const ElementType type = type_attribute(node, "dtype").value_or(ElementType::kInt32);
  if (samples < 0 || (type != ElementType::kInt32 && type != ElementType::kInt64))
    fail(ErrorKind::kInvalidModel, "it cannot draw {} samples of {}", samples, type);

  Value* drawn = Draws(node, logits->element()).uniform({batch, samples, 1});
  Value* shares = node.add(ir::Softmax{}, {node.cast(logits, drawn->element())});
  Value* running = node.reshape(node.add(ir::CumulativeSum{1}, {shares}), {batch, 1, classes});
  // Rounding may leave the total short of 1.
  Value* total = node.add(ir::Slice{2, classes - 1, 1}, {running});
  Value* is_above = node.apply(kLess, {node.apply(kMul, {drawn, total}), running});
  Value* first = node.add(ir::TopPositions{1}, {node.cast(is_above, ElementType::kFloat32)});
  return node.cast(node.reshape(first, {batch, samples}), type);
}

}  // namespace

OperatorTable random_operators() {
  return {
      {"Bernoulli", bernoulli},
      {"Dropout", dropout},
      {"Multinomial", multinomial},
      {"RandomNormal", drawing(normal, from_attribute)},
      {"RandomNormalLike", drawing(normal, like_input)},
      {"RandomUniform", drawing(uniform, from_attribute)},
      {"RandomUniformLike", drawing(uniform, like_input)},
  };
}

}  // namespace tilefuse::frontend
