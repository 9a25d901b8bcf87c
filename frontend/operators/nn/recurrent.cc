// RNN, GRU and LSTM. One product projects the inputs of all times, and then a Scan runs each direction.
#include <algorithm>
#include <cctype>

#include "frontend/operators/common/attention_heads.h"
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

using ir::Size;
using ir::Value;
using ir::Values;
using enum ir::Function;

enum Input : size_t { kX, kWeights, kRecurrence, kBias, kLengths, kFirstState, kPeepholes = kFirstState + 2 };
// A quantized LSTM has these too, each with a zero point after it.
enum Scale : size_t { kWeightScale = kPeepholes + 1, kRecurrenceScale = kWeightScale + 2 };
enum Direction { kForward, kReverse, kBidirectional };

struct Activation {
  std::string_view name;
  bool has_alpha = false;
  bool has_beta = false;
  OnnxAttributes parameters;

  Value* apply(NodeView& node, Value* x) const {
    const auto parameter = [&](const char* key, float fallback) {
      return parameters.contains(key) ? std::get<float>(parameters.at(key)) : fallback;
    };
    if (name == "Affine")
      return with(node, kAdd, with(node, kMul, x, parameter("alpha", 1)), parameter("beta", 0));
    if (name == "ScaledTanh")
      return with(node, kMul, node.apply(kTanh, {with(node, kMul, x, parameter("beta", 1))}),
                  parameter("alpha", 1));
    return spell(node, name, {x}, parameters);
  }
};

Activation activation_named(std::string_view name) {
  static const std::vector<Activation> known{{"Affine", true, true},
                                             {"Elu", true},
                                             {"HardSigmoid", true, true},
                                             {"LeakyRelu", true},
                                             {"Relu"},
                                             {"ScaledTanh", true, true},
                                             {"Sigmoid"},
                                             {"Softplus"},
                                             {"Softsign"},
                                             {"Tanh"},
                                             {"ThresholdedRelu", true}};
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  for (const Activation& activation : known) {
    if (std::ranges::equal(activation.name, name, {}, lower, lower)) return activation;
  }
  fail(ErrorKind::kUnsupported, "the activation {} is not supported", quote(name));
}

// Those of each direction in turn. The alphas and betas go, in order, to those that take one.
std::vector<Activation> read_activations(NodeView& node, const std::vector<std::string>& usual,
                                         size_t directions) {
  std::vector<std::string> twice = usual;
  twice.insert(twice.end(), usual.begin(), usual.end());
  const auto names = node.optional_attribute<std::vector<std::string>>("activations").value_or(twice);
  if (names.size() != usual.size() * directions && names.size() != twice.size())
    fail(ErrorKind::kInvalidModel, "it has {} activations, not {}", names.size(), usual.size() * directions);
  std::vector<Activation> activations(names.size());
  std::ranges::transform(names, activations.begin(), activation_named);
  for (const auto& [key, takes] :
       {std::pair{"alpha", &Activation::has_alpha}, std::pair{"beta", &Activation::has_beta}}) {
    const auto values = node.optional_attribute<std::vector<float>>(fmt::format("activation_{}", key))
                            .value_or(std::vector<float>());
    for (auto next = values.begin(); Activation& activation : activations) {
      if (activation.*takes && next != values.end()) activation.parameters[key] = *next++;
    }
  }
  return activations;
}

// Floats as [directions, gates, depth], or codes as [directions, depth, gates].
struct Weights {
  Value* stored = nullptr;
  Value* scale = nullptr;  // These two are [directions, 1, gates or 1], and null for floats.
  Value* zero_point = nullptr;

  // As [directions, gates, depth].
  Value* values(NodeView& node) const {
    if (!scale) return stored;
    // With a scale for each column, the directions can share one product.
    Value* by_column = node.add(ir::Broadcast{{stored->shape()[2]}}, {scale});
    const ir::Axes block(stored->rank(), kBroadcast);
    return swap_axes(node, dequantize(node, {stored, by_column, zero_point}, block, scale->element()), 1, 2);
  }
};

// What a cell is spelled from, for one time and direction. Gates lie side by side, along the last axis.
struct Step {
  NodeView& node;
  int64_t hidden;
  std::span<const Activation> activations;
  std::optional<float> clip;
  Value* projected;   // The input's share of the gates.
  Value* recurrence;  // [hidden, gates]
  Value* bias;        // Of the recurrence. This and the next may be null.
  Value* peepholes;
  ir::MatMul matmul;

  Value* add(Value* a, Value* b) const { return node.apply(kAdd, {a, b}); }
  Value* times(Value* a, Value* b) const { return node.apply(kMul, {a, b}); }
  Value* complement(Value* x) const { return node.apply(kSub, {node.scalar(1, x), x}); }

  Value* gates(Value* all, int64_t first, int64_t count = 1) const {
    return node.add(ir::Slice{std::ssize(all->shape()) - 1, first * hidden, count * hidden}, {all});
  }
  // The state's share of some gates.
  Value* recur(Value* state, int64_t first, int64_t count = 1) const {
    Value* product = node.add(matmul, {state, gates(recurrence, first, count)});
    return bias ? add(product, gates(bias, first, count)) : product;
  }
  Value* activate(size_t which, Value* x) const {
    return activations[which].apply(node, clip ? with(node, kMin, with(node, kMax, x, -*clip), *clip) : x);
  }
};

struct Cell {
  int64_t gate_count;
  size_t state_count;
  std::vector<std::string> activations;
  // The next states. The first is also the output.
  std::function<Values(const Step& step, const Values& states)> advance;
  bool is_quantized = false;
};

Values advance_rnn(const Step& step, const Values& states) {
  return {step.activate(0, step.add(step.recur(states[0], 0), step.projected))};
}

Values advance_gru(bool resets_product, const Step& step, const Values& states) {
  enum Gate : int64_t { kUpdate, kReset, kCandidate };
  Value* h = states[0];
  Value* product = step.recur(h, 0, resets_product ? 3 : 2);
  const auto gate = [&](Gate which) {
    return step.activate(0, step.add(step.gates(product, which), step.gates(step.projected, which)));
  };
  Value* update = gate(kUpdate);
  Value* recalled = resets_product ? step.times(gate(kReset), step.gates(product, kCandidate))
                                   : step.recur(step.times(gate(kReset), h), kCandidate);
  Value* candidate = step.activate(1, step.add(recalled, step.gates(step.projected, kCandidate)));
  return {step.add(step.times(step.complement(update), candidate), step.times(update, h))};
}

Values advance_lstm(bool couples_gates, const Step& step, const Values& states) {
  enum Gate : int64_t { kInput, kOutput, kForget, kCandidate };
  Value* sums = step.add(step.recur(states[0], 0, 4), step.projected);
  const auto gate = [&](Gate which, Value* memory) {
    Value* sum = step.gates(sums, which);
    return step.activate(
        0, step.peepholes ? step.add(sum, step.times(step.gates(step.peepholes, which), memory)) : sum);
  };
  Value* input = gate(kInput, states[1]);
  Value* forget = couples_gates ? step.complement(input) : gate(kForget, states[1]);
  Value* memory = step.add(step.times(forget, states[1]),
                           step.times(input, step.activate(1, step.gates(sums, kCandidate))));
  // The memory is no gate, so it is not clipped.
  return {step.times(gate(kOutput, memory), step.activations[2].apply(step.node, memory)), memory};
}

// An operator's operands, with time before batch whatever its layout.
class Layer {
 public:
  Layer(NodeView& node, Cell cell)
      : node_(node),
        cell_(std::move(cell)),
        direction_(choice<Direction>(
            node, "direction", "forward",
            {{"forward", kForward}, {"reverse", kReverse}, {"bidirectional", kBidirectional}})),
        directions_(direction_ == kBidirectional ? 2 : 1),
        is_batch_first_(node.flag("layout")),
        activations_(read_activations(node, cell_.activations, directions_)),
        clip_(node.optional_attribute<float>("clip")) {
    if (clip_ && !(*clip_ > 0)) fail(ErrorKind::kInvalidModel, "its clip is {}, but must be above 0", *clip_);
    node.flag("output_sequence");  // Before opset 7, it allowed the first output to be left out.
    require_floats(node.input(kX), "input");
    require_rank(node.input(kX), "input", 3);
    require_rank(node.input(kRecurrence), "recurrence", 3);
    const std::optional<int64_t> hidden = node.optional_attribute<int64_t>("hidden_size");
    const Size& depth = node.input(kRecurrence)->shape()[cell_.is_quantized ? 1 : 2];
    hidden_ = hidden ? *hidden : require_constant(depth, "hidden size");
    if (hidden_ < 1 || hidden_ > INT32_MAX) fail(ErrorKind::kInvalidModel, "its hidden size is {}", hidden_);
    width_ = cell_.gate_count * hidden_;

    Value* x = relaid(node.input(kX));
    time_ = x->shape()[0];
    batch_ = x->shape()[1];
    recurrence_ = read_weights(kRecurrence, kRecurrenceScale, "recurrence", hidden_);
    bias_ = shaped(node.optional_input(kBias), "bias", {directions_, 2 * width_});
    if (cell_.state_count > 1)
      peepholes_ = shaped(node.optional_input(kPeepholes), "peepholes", {directions_, 3 * hidden_});
    if (Value* lengths = shaped(node.optional_input(kLengths), "vector of lengths", {batch_}))
      lengths_ = unsqueeze(node, checked_lengths(node, lengths, time_), 1);
    projected_ = project(x);
  }

  // The output at each time, and then the last states.
  Values outputs() const {
    std::vector<Values> parts(1 + cell_.state_count);
    for (int64_t direction = 0; direction < directions_; ++direction) {
      const Values results = scan(direction);
      parts[0].push_back(unsqueeze(node_, results.back(), 1));
      for (size_t i = 0; i < cell_.state_count; ++i)
        parts[1 + i].push_back(relaid(unsqueeze(node_, results[i], 0)));
    }
    const auto join = [&](const Values& sides, int64_t axis) {
      return sides.size() == 1 ? sides.front() : node_.add(ir::Concat{axis}, sides);
    };
    Values all{join(parts[0], 1)};
    if (is_batch_first_) all[0] = node_.add(ir::Transpose{{2, 0, 1, 3}}, all);
    for (size_t i = 1; i < parts.size(); ++i) all.push_back(join(parts[i], is_batch_first_ ? 1 : 0));
    return all;
  }

 private:
  // To the operator's layout, or back.
  Value* relaid(Value* x) const { return swap_axes(node_, x, 0, is_batch_first_ ? 1 : 0); }

  Value* shaped(Value* x, std::string_view role, const ir::Shape& shape) const {
    if (x) require_shape(node_, x, role, shape);
    return x ? node_.reshape(x, shape) : nullptr;
  }

  Weights read_weights(Input position, Scale scale, std::string_view role, const Size& depth) const {
    Value* stored = node_.input(position);
    require_shape(
        node_, stored, role,
        cell_.is_quantized ? ir::Shape{directions_, depth, width_} : ir::Shape{directions_, width_, depth});
    if (!cell_.is_quantized) return {stored};
    require_type(stored, role, {ElementType::kInt8, ElementType::kUint8});
    const auto parameter = [&](Value* x, std::string_view kind, ElementType type) {
      const std::string name = fmt::format("{}'s {}", role, kind);
      require_type(x, name, {type});
      require_shape(node_, x, name, x->rank() == 1 ? ir::Shape{directions_} : ir::Shape{directions_, width_});
      return node_.reshape(x, {directions_, 1, x->rank() == 1 ? 1 : width_});
    };
    return {stored, parameter(node_.input(scale), "scale", ElementType::kFloat32),
            parameter(node_.input(scale + 1), "zero point", stored->element())};
  }

  ir::MatMul matmul() const { return {.int8_activations = cell_.is_quantized}; }

  // x[direction]
  static Value* side(NodeView& node, Value* x, int64_t direction) {
    return node.reshape(node.add(ir::Slice{0, direction, 1}, {x}),
                        {x->shape().begin() + 1, x->shape().end()});
  }

  // As [time, batch, direction and gate].
  Value* project(Value* x) const {
    const int64_t columns = directions_ * width_;
    Value* weights = read_weights(kWeights, kWeightScale, "weight", x->shape()[2]).values(node_);
    weights = swap_axes(node_, node_.reshape(weights, {columns, weights->shape()[2]}), 0, 1);
    Value* product = node_.add(matmul(), {x, weights});
    if (!bias_) return product;
    return node_.apply(kAdd,
                       {product, node_.reshape(node_.add(ir::Slice{1, 0, width_}, {bias_}), {columns})});
  }

  Value* first_state(size_t which, int64_t direction) const {
    const ir::Shape shape =
        is_batch_first_ ? ir::Shape{batch_, directions_, hidden_} : ir::Shape{directions_, batch_, hidden_};
    Value* given = shaped(node_.optional_input(kFirstState + which), "initial state", shape);
    return given ? side(node_, relaid(given), direction)
                 : node_.add(ir::Broadcast{{batch_, hidden_}}, {node_.scalar(0, projected_)});
  }

  // Gives the last states, and then the output at each time.
  Values scan(int64_t direction) const {
    Values inputs;
    for (size_t i = 0; i < cell_.state_count; ++i) inputs.push_back(first_state(i, direction));
    inputs.push_back(node_.add(ir::Slice{2, direction * width_, width_}, {projected_}));
    if (lengths_) inputs.push_back(node_.apply(kLess, {positions(node_, time_, 2), lengths_}));

    const auto scanned = static_cast<int64_t>(inputs.size() - cell_.state_count);
    const int64_t is_backward = direction_ == kReverse || direction == 1 ? 1 : 0;
    // The weights go in whole, so that the body sees them as the constants that they are.
    const Subgraph body{
        {bias_, peepholes_, recurrence_.stored, recurrence_.scale, recurrence_.zero_point},
        [&](ir::Graph& graph, const OnnxValues& states, const OnnxValues& weights) {
          return as_values(spell_step(direction, graph, tensors_in(states), as_tensors(weights, "a weight")));
        }};
    Values results = spell_all(node_, "Scan", inputs,
                               {{"body", body},
                                {"num_scan_inputs", scanned},
                                {"scan_input_directions", ir::Axes(scanned, is_backward)},
                                {"scan_output_directions", ir::Axes{is_backward}}},
                               cell_.state_count + 1);
    // An empty sequence ends in states of 0, as in ONNX Runtime.
    for (size_t i = 0; lengths_ && i < cell_.state_count; ++i)
      results[i] =
          node_.apply(kSelect, {with(node_, kEqual, lengths_, 0), node_.scalar(0, results[i]), results[i]});
    return results;
  }

  Values spell_step(int64_t direction, ir::Graph& graph, const Values& inputs, const Values& weights) const {
    NodeView node = node_.within(graph);
    const size_t count = cell_.activations.size();
    Value* recurrence = node.reshape(Weights{weights[2], weights[3], weights[4]}.values(node),
                                     {directions_, width_, hidden_});
    const Step step{
        .node = node,
        .hidden = hidden_,
        .activations = std::span(activations_).subspan(direction * count, count),
        .clip = clip_,
        .projected = inputs[cell_.state_count],
        .recurrence = swap_axes(node, side(node, recurrence, direction), 0, 1),
        .bias = bias_ ? node.add(ir::Slice{0, width_, width_}, {side(node, weights[0], direction)}) : nullptr,
        .peepholes = peepholes_ ? side(node, weights[1], direction) : nullptr,
        .matmul = matmul()};
    Values results = cell_.advance(step, inputs);
    results.push_back(results.front());
    // Past its length, a sequence keeps its states and gives 0. So in reverse it starts at its own end.
    for (size_t i = 0; lengths_ && i < results.size(); ++i) {
      Value* idle = i < cell_.state_count ? inputs[i] : node.scalar(0, results[i]);
      results[i] = node.apply(kSelect, {inputs.back(), results[i], idle});
    }
    return results;
  }

  NodeView& node_;
  Cell cell_;
  Direction direction_;
  int64_t directions_;
  bool is_batch_first_;
  std::vector<Activation> activations_;
  std::optional<float> clip_;
  int64_t hidden_ = 0;
  int64_t width_ = 0;  // Of all the gates of one direction.
  Size time_;
  Size batch_;
  Value* projected_ = nullptr;
  Weights recurrence_;
  Value* bias_ = nullptr;  // This and the rest are null if they are not given.
  Value* peepholes_ = nullptr;
  Value* lengths_ = nullptr;
};

// Halves are computed in float32, so that rounding does not build up over time.
Results recurrent(NodeView& node, Cell cell) {
  const ElementType type = node.input(kX)->element();
  node.widen_half_inputs();
  Values outputs = Layer(node, std::move(cell)).outputs();
  for (Value*& output : outputs) output = node.cast(output, type);
  return outputs;
}

Results rnn(NodeView& node) { return recurrent(node, {1, 1, {"Tanh"}, advance_rnn}); }

Results gru(NodeView& node) {
  return recurrent(
      node, {3, 1, {"Sigmoid", "Tanh"}, std::bind_front(advance_gru, node.flag("linear_before_reset"))});
}

Results lstm(bool is_quantized, NodeView& node) {
  return recurrent(node, {4,
                          2,
                          {"Sigmoid", "Tanh", "Tanh"},
                          std::bind_front(advance_lstm, node.flag("input_forget")),
                          is_quantized});
}

}  // namespace

OperatorTable recurrent_operators() {
  return {
      {"GRU", gru},
      {"LSTM", std::bind_front(lstm, false)},
      {"RNN", rnn},
      {"com.microsoft.DynamicQuantizeLSTM", std::bind_front(lstm, true)},
  };
}

}  // namespace tilefuse::frontend
