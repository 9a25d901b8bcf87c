// What a convolution takes in besides its epilogue: scales after it, and an activation before it.
#include <algorithm>
#include <cmath>

#include "ir/ops/convolution.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/views.h"
#include "passes/driver/rewriter.h"
#include "passes/passes.h"

namespace tilefuse::passes {
namespace {

using ir::Function;
using ir::Value;

// A weight in half precision would be rounded a second time, so its scale is left to the epilogue.
bool has_adjustable_weight(const ir::Conv& op, const ir::Node& node) {
  const Value* w = node.input(1);
  return op.epilogue.empty() && !op.b.has_scale && w->constant() && is_float(w->element()) &&
         bits_of(w->element()) >= 32;
}

// Whether a constant varies along the channels of `whole` at most.
bool is_by_channel(const Value& constant, const Value& whole) {
  const ir::Size count = constant.type().count();
  return constant.rank() <= whole.rank() &&
         (count == 1 || (constant.rank() + 1 >= whole.rank() && count == whole.shape()[1] &&
                         count == constant.shape()[constant.rank() + 1 - whole.rank()]));
}

// Scaling the terms by infinity could give NaN where scaling their sum does not.
bool is_finite_scaling(Function function, const ir::Tensor& scale) {
  bool is_finite = true;
  ir::for_each_index(scale.shape, [&](const ir::Extents& index) {
    const double value = scale.get(index).as_real();
    is_finite &= std::isfinite(function == Function::kDiv ? 1 / value : value);
  });
  return is_finite;
}

Function function_of(const Match& match) { return match.root()->producer_as<ir::Elementwise>()->function; }

// Tiles overlap, so a prologue runs more than once on some elements. That is worth it only for what costs no
// more than moving them.
bool is_cheap(const ir::Instruction& instruction) {
  using enum Function;
  constexpr std::array kCheap{kCast, kAdd, kSub, kMul, kMin, kMax, kNeg, kAbs, kLeakyRelu};
  return instruction.kind != ir::Instruction::Kind::kApply ||
         std::ranges::contains(kCheap, instruction.function);
}

struct Prologue {
  Value* input = nullptr;
  ir::Program program;
};

// The node as a cheap function of one tensor, if it is one.
std::optional<Prologue> as_prologue(const ir::Node& node) {
  constexpr size_t kMostInstructions = 8;
  const std::optional<ir::Program> program = ir::program_of(node.op(), ir::types_of(node.inputs()));
  if (!program || !ir::is_float32_or_half(node.output()->element())) return std::nullopt;
  Prologue prologue;
  std::vector<ir::Register> arguments;
  for (Value* input : node.inputs()) {
    if (const std::optional<double> number = input->scalar()) {
      arguments.push_back(prologue.program.literal(*number, input->element()));
    } else if (input->shape() == node.output()->shape() && (!prologue.input || prologue.input == input)) {
      prologue.input = input;
      arguments.push_back(prologue.program.input(0, input->element()));
    } else {
      return std::nullopt;
    }
  }
  prologue.program.splice(*program, arguments);
  const std::span<const ir::Instruction> instructions = prologue.program.instructions();
  const bool suits = prologue.input && prologue.program.fits_float_lanes() &&
                     instructions.size() <= kMostInstructions && std::ranges::all_of(instructions, is_cheap);
  return suits ? std::optional(prologue) : std::nullopt;
}

// If anything else needs the value, it is in memory anyway.
bool is_only_convolved(const Value& value) {
  return !value.is_graph_output() && std::ranges::all_of(value.uses(), [](const ir::Use& use) {
    const auto* reader = use.node->op().as<ir::Conv>();
    return reader && use.operand == 0 && reader->prologue.empty() && !reader->a.has_scale;
  });
}

}  // namespace

bool fold_into_convolutions(PassContext& context) {
  const auto any_constant = [] {
    return such_that(any(), [](const Value& value) { return value.constant() != nullptr; });
  };
  const Pattern bias = any_constant();
  const Pattern change = any_constant();
  const Pattern conv = op<ir::Conv>({any(), any()}, has_adjustable_weight);
  const Pattern biased = one_of({conv, conv + bias});

  const auto scale = [=](Match& m) {
    const Function function = function_of(m);
    if (!is_by_channel(*m[change], *m[conv])) return m.decline("the scale is not one for each channel");
    if (!is_finite_scaling(function, *m[change]->constant())) return m.decline("the scale is not finite");
    Value* by_column = m.add(ir::Reshape{{m[change]->type().count()}}, {m[change]});
    const ir::Node& node = *m[conv]->producer();
    ir::Values inputs = node.inputs();
    inputs[1] = m.apply(function, {inputs[1], by_column});
    Value* scaled = m.add(node.op(), inputs);
    return m[bias] ? m.apply(Function::kAdd, {scaled, m.apply(function, {m[bias], m[change]})}) : scaled;
  };
  const auto shift = [=](Match& m) {
    if (!is_by_channel(*m[change], *m[conv])) return m.decline("the shift is not one for each channel");
    if (!m[bias]) return m.apply(Function::kAdd, {m[conv], m.apply(Function::kNeg, {m[change]})});
    return m.apply(Function::kAdd, {m[conv], m.apply(function_of(m), {m[bias], m[change]})});
  };
  // An integer convolution has its scale after it already.
  const Pattern sums = cast(op<ir::Conv>({any(), any()}, [](const ir::Conv& op, const ir::Node&) {
    return op.b.has_scale && op.b.decoded == ElementType::kInt32;
  }));
  const Pattern factor =
      such_that(any_constant(), [](const Value& value) { return value.element() == ElementType::kFloat32; });
  const Pattern scaled = one_of({sums * factor + bias, sums * factor});
  const auto rescale = [=](Match& m) {
    const Function function = function_of(m);
    if (!is_by_channel(*m[change], *m[sums])) return m.decline("the scale is not one for each channel");
    if (!is_finite_scaling(function, *m[change]->constant())) return m.decline("the scale is not finite");
    Value* result = m.apply(Function::kMul, {m[sums], m.apply(function, {m[factor], m[change]})});
    return m[bias] ? m.apply(Function::kAdd, {result, m.apply(function, {m[bias], m[change]})}) : result;
  };
  const std::array<Rule, 3> rules{{
      {one_of({scaled * change, scaled / change}), rescale, "scale in an integer Conv's scale"},
      {one_of({biased * change, biased / change}), scale, "scale in a Conv's weight"},
      {one_of({conv + bias + change, biased - change}), shift, "shift in a Conv's bias"},
  }};
  return apply_rules(context, rules);
}

// With a few output channels, most lanes would idle. But where windows do not overlap, all their taps can be
// columns.
bool widen_transposed_convolutions(PassContext& context) {
  const auto suits = [](const ir::Conv& op, const ir::Node& node) {
    constexpr int64_t kMostColumns = 4;
    const ir::Shape& input = node.input(0)->shape();
    bool tiles = op.transposed && op.groups == 1 && op.window == op.strides && op.window.size() <= 3;
    for (size_t axis = 0; tiles && axis < op.window.size(); ++axis)
      tiles = op.dilations[axis] == 1 && op.pads[axis] == 0 &&
              op.lengths[axis] == input[axis + 2] * op.window[axis];
    return tiles && has_adjustable_weight(op, node) &&
           ir::always_at_most(node.input(1)->shape()[1], kMostColumns);
  };
  const auto rewrite = [](Match& m) {
    const ir::Node& node = *m.root()->producer();
    ir::Conv conv = *node.op().as<ir::Conv>();
    const ir::Shape& input = node.input(0)->shape();
    const ir::Shape window = ir::shape_of(ir::Extents(conv.window));
    const ir::Size taps = ir::product(window);
    const ir::Size columns = node.input(1)->shape()[1];
    ir::Values inputs = node.inputs();
    inputs[1] = m.add(ir::Transpose{{1, 2, 0}}, {m.add(ir::Reshape{{taps, input[1], columns}}, {inputs[1]})});
    inputs[1] = m.add(ir::Reshape{{input[1], columns * taps}}, {inputs[1]});
    conv.window = conv.strides = conv.dilations;
    conv.lengths = {input.begin() + 2, input.end()};
    conv.transposed = false;

    ir::Shape split{input[0], columns};
    split.insert(split.end(), window.begin(), window.end());
    split.insert(split.end(), conv.lengths.begin(), conv.lengths.end());
    ir::Axes order{0, 1};
    for (int64_t axis = 0; axis < std::ssize(window); ++axis)
      order.insert(order.end(), {2 + std::ssize(window) + axis, 2 + axis});
    Value* spread = m.add(ir::Transpose{order}, {m.add(ir::Reshape{split}, {m.add(conv, inputs)})});
    return m.add(ir::Reshape{m.root()->shape()}, {spread});
  };
  return apply_rules(context, std::array{Rule{op<ir::Conv>({any(), any()}, suits), rewrite}});
}

// Weight decay leaves a dead channel's parameters subnormal, and each product with one then takes an x86 CPU
// a hundred times as long. Raising them changes nothing that float32 could show beside the layer's other
// terms. Unlike zeros, they still pass on an infinity with its sign.
bool raise_tiny_weights(PassContext& context) {
  static constexpr float kLeast = 0x1p-90F;
  static constexpr float kLive = 0x1p-20F;
  const auto numbers_of = [](const SharedBytes& dense) {
    return std::span(reinterpret_cast<const float*>(dense.bytes.data()), dense.bytes.size() / sizeof(float));
  };
  const auto has_any = [&](const Value& value, const auto& test) {
    return value.constant() && value.element() == ElementType::kFloat32 &&
           std::ranges::any_of(numbers_of(value.constant()->dense_bytes()), test);
  };
  const auto is_tiny = [](float number) { return number != 0 && std::abs(number) < kLeast; };
  const auto raise = [&](ir::Node* node, size_t operand) {
    Value* old = node->input(operand);
    if (!has_any(*old, is_tiny)) return false;
    const ir::Tensor raised = old->constant()->cast(ElementType::kFloat32);
    for (float& number : std::span(reinterpret_cast<float*>(raised.data), raised.count()))
      number = is_tiny(number) ? std::copysign(kLeast, number) : number;
    context.graph.set_input(node, operand, context.graph.add_constant(raised));
    context.graph.erase_if_unused(old);
    return true;
  };
  bool changed = false;
  for (ir::Node* node : context.worklist) {
    if (node->is_erased() || !node->op().as<ir::Conv>() ||
        !has_any(*node->input(1), [](float number) { return std::abs(number) >= kLive; }))
      continue;
    changed |= raise(node, 1);
    ir::Node* reader = node->output()->sole_consumer();
    const auto* bias = reader ? reader->op().as<ir::Elementwise>() : nullptr;
    if (bias && bias->function == Function::kAdd) changed |= raise(reader, 1);
  }
  return changed;
}

bool fuse_prologues(PassContext& context) {
  bool changed = false;
  for (const ir::Node* node : context.worklist) {
    const std::optional<Prologue> prologue = node->is_erased() ? std::nullopt : as_prologue(*node);
    if (!prologue || !is_only_convolved(*node->output())) continue;
    while (!node->is_erased()) {  // Which it is once its last reader has been replaced.
      const ir::Node* reader = node->output()->uses().front().node;
      ir::Conv fused = *reader->op().as<ir::Conv>();
      fused.prologue = prologue->program;
      ir::Values inputs = reader->inputs();
      inputs[0] = prologue->input;
      ir::Origins origins = node->origins;
      origins.merge(reader->origins);
      context.remarks.record("Conv prologue", origins);
      context.graph.replace(reader->output(), context.graph.add(fused, inputs, origins));
    }
    changed = true;
  }
  return changed;
}

}  // namespace tilefuse::passes
