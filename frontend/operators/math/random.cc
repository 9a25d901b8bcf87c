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
  Draws(NodeView& node, ElementType served)
      : node_(node), type_(served == ElementType::kFloat64 ? served : ElementType::kFloat32) {
    if (const std::optional<float> seed = node.optional_attribute<float>("seed")) {
      key_ = std::bit_cast<uint32_t>(*seed);
      has_seed_ = true;
    } else {
      for (const unsigned char letter : node.name()) key_ = ir::mix_bits(key_ + letter);
    }
  }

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
  uint64_t key_ = 0;
  bool has_seed_ = false;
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
      {"Multinomial", multinomial},
      {"RandomNormal", drawing(normal, from_attribute)},
      {"RandomNormalLike", drawing(normal, like_input)},
      {"RandomUniform", drawing(uniform, from_attribute)},
      {"RandomUniformLike", drawing(uniform, like_input)},
  };
}

}  // namespace tilefuse::frontend
