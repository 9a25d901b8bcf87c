// Mixtures of experts, as indexed matmuls over rows of [tokens, k or 1, 1, width].
#include <array>
#include <cmath>
#include <functional>

#include "frontend/operators/microsoft/operators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/reductions.h"
#include "ir/ops/selection.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend::microsoft {
namespace {

using ir::Size;
using ir::Value;
using enum ElementType;
using enum ir::Function;

// The experts that each token goes to, and how much each counts.
struct Choice {
  Value* experts;  // Both are [tokens, k].
  Value* weights;
};

// `shares` weigh the experts in place of the softmax of the logits, unless they are null.
Choice choose_experts(NodeView& node, Value* logits, Value* shares) {
  require_default(node, "use_sparse_mixer");
  const Size count = logits->shape()[1];
  const int64_t k = extent_attribute(node, "k", 1);
  node.require_at_most(k, count, "its k is more than its experts");
  logits = node.cast(logits, kFloat32);
  // Backwards, since the last of equal experts wins.
  Value* from_end = node.add(ir::TopPositions{k}, {columns_of(node, logits, count - 1, count, -1)});
  Value* experts = node.apply(kSub, {node.sizes({}, {count - 1}), from_end});

  if (shares) require_shape(node, shares, "router_weights", logits->shape());
  shares = shares ? node.cast(shares, kFloat32) : node.add(ir::Softmax{}, {logits});
  Value* weights = node.add(ir::GatherElements{1}, {shares, experts});
  if (node.flag("normalize_routing_weights")) {
    Value* sum = node.add(ir::Reduce{ir::Reduction::kSum, {1}}, {weights});
    weights = node.apply(
        kDiv, {weights, node.apply(kSelect, {with(node, kEqual, sum, 0), node.scalar(1, sum), sum})});
  }
  return {experts, weights};
}

enum class Activation { kIdentity, kRelu, kSquaredRelu, kGelu, kSilu, kSwiglu, kGeglu };
// Where a gated activation finds its linear half: in the third layer, or in the first with its gate.
enum Fusion : int64_t { kApart, kInterleaved, kConcatenated };

class FeedForward {
 public:
  explicit FeedForward(NodeView& node)
      : node_(node),
        activation_(choice<Activation>(node, "activation_type", "relu",
                                       {{"identity", Activation::kIdentity},
                                        {"relu", Activation::kRelu},
                                        {"relu2", Activation::kSquaredRelu},
                                        {"gelu", Activation::kGelu},
                                        {"silu", Activation::kSilu},
                                        {"swiglu", Activation::kSwiglu},
                                        {"geglu", Activation::kGeglu}})),
        fusion_(node.integer("swiglu_fusion", kApart)),
        alpha_(node.real("activation_alpha", 1)),
        beta_(node.real("activation_beta", 0)),
        limit_(node.real("swiglu_limit", INFINITY)) {
    require_default(node, "swiglu_limit_after_activation");
    if (fusion_ < kApart || fusion_ > kConcatenated)
      fail(ErrorKind::kInvalidModel, "there is no swiglu_fusion {}", fusion_);
  }

  bool is_gated() const { return activation_ == Activation::kSwiglu || activation_ == Activation::kGeglu; }
  bool is_fused() const { return is_gated() && fusion_ != kApart; }

  // Of the results of the first layer, and of the third if there is one.
  Value* activate(Value* first, Value* third) const {
    if (!is_fused()) return gate(first, third);
    const Size half = floor_div(first->shape().back(), 2);
    const int64_t step = fusion_ == kInterleaved ? 2 : 1;
    return gate(columns_of(node_, first, 0, half, step),
                columns_of(node_, first, fusion_ == kInterleaved ? 1 : half, half, step));
  }

 private:
  Value* gate(Value* x, Value* linear) const {
    switch (activation_) {
      case Activation::kIdentity: break;
      case Activation::kRelu: x = with(node_, kMax, x, 0); break;
      case Activation::kSquaredRelu: x = with(node_, kPow, with(node_, kMax, x, 0), 2); break;
      case Activation::kGelu:
      case Activation::kGeglu: x = node_.apply(kGeluTanh, {x}); break;
      case Activation::kSilu: x = node_.apply(kSilu, {x}); break;
      case Activation::kSwiglu:
        x = with(node_, kMin, x, limit_);
        x = node_.apply(kMul, {x, node_.apply(kSigmoid, {with(node_, kMul, x, alpha_)})});
        linear = with(node_, kAdd, with(node_, kMin, with(node_, kMax, linear, -limit_), limit_), beta_);
    }
    return linear ? node_.apply(kMul, {x, linear}) : x;
  }

  NodeView& node_;
  Activation activation_;
  int64_t fusion_;
  float alpha_;
  float beta_;
  float limit_;
};

// Where an operator has the inputs of its three layers.
struct LayerInputs {
  size_t weights;
  size_t bias;
};

// How MoE and QMoE differ.
struct Format {
  std::array<LayerInputs, 3> layers;
  // The number of weights in one element of the second layer's tensor.
  int64_t packing = 1;
  // A layer's weights as values of this shape.
  std::function<Value*(size_t layer, const ir::Shape& shape)> read_weights;
  Value* shares = nullptr;
  ir::MatMul product;
};

// Older files declare the last two axes in the other order, for the same elements.
Value* stored_weights(NodeView& node, Value* stored, const ir::Shape& shape) {
  const std::string complaint =
      fmt::format("the weights of a layer are {}, but must be {}", stored->type(), ir::format_shape(shape));
  if (stored->rank() != shape.size()) fail(ErrorKind::kInvalidModel, "{}", complaint);
  node.require_equal(stored->shape()[0], shape[0], complaint);
  node.require_equal(stored->type().count(), ir::product(shape), complaint);
  return node.reshape(stored, shape);
}

Value* mix_experts(NodeView& node, const Format& format) {
  Value* input = node.input(0);
  Value* logits = node.input(1);
  require_type(input, "input", {kFloat32, kFloat16, kBfloat16});
  if (input->rank() != 3) require_rank(input, "input, unless it has an axis of sequences,", 2);
  const Value* second = node.input(format.layers[1].weights);
  require_rank(second, "second layer", 3);
  const int64_t experts = require_constant(second->shape()[0], "number of experts");
  const Size tokens = ir::product(std::span(input->shape()).first(input->rank() - 1));
  const Size width = input->shape().back();
  const Size inner = floor_div(second->shape()[1] * second->shape()[2] * format.packing, max(width, 1));
  require_floats(logits, "router_probs");
  require_shape(node, logits, "router_probs", {tokens, experts});

  const FeedForward feed_forward(node);
  const bool has_third = node.optional_input(format.layers[2].weights) != nullptr;
  if (feed_forward.is_gated() && feed_forward.is_fused() == has_third)
    fail(ErrorKind::kInvalidModel, "a gated activation needs either a swiglu_fusion or a third layer");
  const Choice choice = choose_experts(node, node.reshape(logits, {tokens, experts}), format.shares);
  ir::MatMul product = format.product;
  product.indexed = true;
  const auto apply = [&](size_t layer, Value* rows, const Size& outputs) {
    Value* weights = format.read_weights(layer, {experts, outputs, rows->shape().back()});
    Value* y = node.add(product, {rows, swap_axes(node, weights, 1, 2), choice.experts});
    Value* bias = node.optional_input(format.layers[layer].bias);
    if (!bias) return y;
    require_shape(node, bias, "bias of a layer", {experts, outputs});
    return node.apply(kAdd, {y, node.add(ir::Gather{0}, {unsqueeze(node, bias, 1), choice.experts})});
  };
  Value* rows = node.reshape(input, {tokens, 1, 1, width});
  Value* first = apply(0, rows, feed_forward.is_fused() ? 2 * inner : inner);
  Value* hidden = feed_forward.activate(first, has_third ? apply(2, rows, inner) : nullptr);
  Value* results =
      node.reshape(node.cast(apply(1, hidden, width), kFloat32), {tokens, choice.experts->shape()[1], width});
  Value* sums = node.add(ir::MatMul{}, {unsqueeze(node, choice.weights, 1), results});
  return node.reshape(node.cast(sums, input->element()), input->shape());
}

Results mixture(NodeView& node) {
  Format format{.layers = {{{2, 3}, {4, 5}, {6, 7}}}};
  format.read_weights = [&](size_t layer, const ir::Shape& shape) {
    return stored_weights(node, node.input(format.layers[layer].weights), shape);
  };
  return mix_experts(node, format);
}

// There is a scale for each row of a weight, or for each block of a row. Zero points are packed like the
// codes.
Value* dequantize_experts(NodeView& node, ir::QuantizedTensor<Value*> parts, const ir::Shape& shape,
                          ElementType codes, int64_t block_size) {
  require_type(parts.codes, "weight", {kUint8});
  require_type(parts.scale, "scale", {kFloat32, kFloat16, kBfloat16});
  Value* bytes = stored_weights(node, parts.codes, {shape[0], shape[1], bytes_for(shape[2], codes)});
  parts.codes = unpack(node, bytes, codes, shape[2]);

  const bool has_blocks = parts.scale->rank() == shape.size();
  const ir::Axes block{1, 1, has_blocks ? block_size : ir::Encoding::kWhole};
  const ir::Shape blocks = ir::blocks_of(shape, block);
  ir::Shape stored(blocks.begin(), has_blocks ? blocks.end() : blocks.end() - 1);
  require_shape(node, parts.scale, "scale", stored);
  parts.scale = node.reshape(parts.scale, blocks);
  if (parts.zero_point) {
    const Size count = std::exchange(stored.back(), bytes_for(stored.back(), codes));
    require_type(parts.zero_point, "zero point", {kUint8});
    require_shape(node, parts.zero_point, "zero point", stored);
    parts.zero_point = node.reshape(unpack(node, parts.zero_point, codes, count), blocks);
  } else {
    parts.zero_point = middle_code(node, codes);
  }
  return dequantize(node, parts, block, node.input(0)->element());
}

Results quantized_mixture(NodeView& node) {
  constexpr size_t kFirstZeroPoint = 11;
  constexpr size_t kRouterWeights = 14;
  if (const auto type = node.optional_attribute<std::string>("quant_type"); type && type != "int")
    fail(ErrorKind::kUnsupported, "its quant_type is {}, but only 'int' is supported", quote(*type));
  if (node.integer("weights_prepacked", 0) > 0)
    fail(ErrorKind::kUnsupported, "weights that are packed for CUDA are not supported");
  const int64_t bits = node.integer("expert_weight_bits", 4);
  const auto codes_of = [&](int layer) {
    return unsigned_codes(node.integer(fmt::format("fc{}_expert_weight_bits", layer), bits));
  };
  const std::array codes{codes_of(1), codes_of(2), codes_of(3)};
  const int64_t block_size = extent_attribute(node, "block_size", ir::Encoding::kWhole);

  Format format{.layers = {{{2, 4}, {5, 7}, {8, 10}}},
                .packing = 8 / bits_of(codes[1]),
                .shares = node.optional_input(kRouterWeights),
                .product = product_at_accuracy_level(node)};
  format.read_weights = [&](size_t layer, const ir::Shape& shape) {
    const size_t first = format.layers[layer].weights;
    return dequantize_experts(
        node, {node.input(first), node.input(first + 1), node.optional_input(kFirstZeroPoint + layer)}, shape,
        codes[layer], block_size);
  };
  return mix_experts(node, format);
}

}  // namespace

OperatorTable expert_operators() {
  return {
      {"com.microsoft.MoE", mixture},
      {"com.microsoft.QMoE", quantized_mixture},
  };
}

}  // namespace tilefuse::frontend::microsoft
