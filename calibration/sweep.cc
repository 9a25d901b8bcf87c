#include "calibration/sweep.h"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "ir/ops/control.h"
#include "ir/ops/views.h"

namespace tilefuse::calibration {

using ir::Node;
using ir::Value;

void Substitutes::add(const passes::Layer& layer, const passes::QuantizedWeights& quantized) {
  for (const auto [weight, codes] : std::views::zip(layer.weights, quantized)) {
    for (const Node* reader : weight.readers) entries_[reader] = {&weight, &codes};
  }
}

const Value* judged_output(const ir::Graph& model) {
  const auto found =
      std::ranges::find_if(model.outputs(), [](const Value* output) { return is_float(output->element()); });
  return found == model.outputs().end() ? nullptr : *found;
}

// A segment as a model of its own. Its first inputs and its last outputs are empty tensors, whose shapes
// carry the symbols in and out.
class Sweep::SegmentGraph {
 public:
  SegmentGraph(const Sweep& sweep, Segment segment, std::span<Frontier* const> frontiers,
               const Substitutes& substitutes)
      : sweep_(sweep),
        frontiers_(frontiers),
        substitutes_(substitutes),
        symbols_before_(frontiers.front()->symbols.size()) {
    const auto nodes = std::span(sweep.nodes_).subspan(segment.begin, segment.end - segment.begin);
    size_t symbols = symbols_before_;
    for (const Node* node : nodes) {
      for (const Value* output : node->outputs())
        symbols = std::max(symbols, ir::symbol_count(output->shape()));
    }
    ir::Shape sizes;
    for (const std::string& name : sweep.model_.signature().symbols | std::views::take(symbols))
      sizes.push_back(graph.signature().add_symbol(name));
    for (const ir::Size& size : sizes | std::views::take(symbols_before_)) add_input({kCarrier, {0, size}});

    for (const Node* node : nodes) {
      if (!sweep.varies_[node->output()->number()]) continue;
      add_copy(*node);
      for (const Value* output : node->outputs()) {
        if (sweep.last_reads_[output->number()] > segment.end)
          add_output(copies_[outputs_.emplace_back(output)]);
      }
    }
    for (const ir::Size& size : sizes | std::views::drop(symbols_before_))
      add_output(graph.add(ir::Broadcast{{0, size}},
                           {graph.add_constant(ir::Tensor::scalar(kCarrier, ir::Scalar::real(0)))}));
    graph.erase_dead_code();
  }

  void run(Executable& executable, Frontier& frontier) const {
    std::vector<ir::Tensor> inputs;
    for (const int64_t size : frontier.symbols) inputs.push_back(ir::Tensor::allocate(kCarrier, {0, size}));
    for (const auto& [value, padded_count] : inputs_) {
      const ir::Tensor& tensor = frontier.values.at(value);
      inputs.push_back(padded_count ? ir::Tensor::allocate(tensor.type, {*padded_count}) : tensor);
      if (padded_count)
        std::memcpy(inputs.back().data, tensor.data, ir::byte_count(tensor.type, tensor.shape));
    }
    const std::vector<ir::Tensor> outputs =
        executable.run(std::vector<ir::TensorView>(inputs.begin(), inputs.end()));
    for (const auto [value, tensor] : std::views::zip(outputs_, outputs)) frontier.values[value] = tensor;
    for (const ir::Tensor& carrier : outputs | std::views::drop(outputs_.size()))
      frontier.symbols.push_back(carrier.shape[1]);
  }

  ir::Graph graph;

 private:
  static constexpr ElementType kCarrier = ElementType::kFloat32;

  struct Input {
    const Value* value;
    std::optional<int64_t> padded_count;
  };

  Value* add_input(ir::Type type) {
    return graph.add_input(fmt::format("input {}", graph.inputs().size()), std::move(type));
  }
  void add_output(Value* value) { graph.add_output(fmt::format("output {}", graph.outputs().size()), value); }

  // An input's sizes cannot be formulas, so such a value comes as the start of a vector that is long enough.
  Value* take_from_frontier(const Value* value) {
    const auto is_plain = [](const ir::Size& size) { return size.constant() || size.as_symbol(); };
    if (std::ranges::all_of(value->shape(), is_plain)) {
      inputs_.push_back({value});
      return add_input(value->type());
    }
    int64_t most = 0;
    for (const Frontier* frontier : frontiers_) most = std::max(most, frontier->values.at(value).count());
    inputs_.push_back({value, most});
    Value* elements =
        graph.add(ir::Slice{0, 0, value->type().count()}, {add_input({value->element(), {most}})});
    return graph.add(ir::Reshape{value->shape()}, {elements});
  }

  Value* copy_of(const Value* root) {
    // With a stack of its own, since a chain of values that do not vary may be long.
    for (std::vector<const Value*> pending{root}; !pending.empty();) {
      const Value* value = pending.back();
      if (copies_.contains(value)) {
        pending.pop_back();
      } else if (value->constant()) {
        copies_[value] = graph.add_constant(*value->constant());
      } else if (sweep_.varies_[value->number()]) {
        copies_[value] = take_from_frontier(value);
      } else {
        const ir::Values& inputs = value->producer()->inputs();
        const auto missing =
            std::ranges::find_if(inputs, [&](const Value* input) { return !copies_.contains(input); });
        missing == inputs.end() ? add_copy(*value->producer()) : pending.push_back(*missing);
      }
    }
    return copies_[root];
  }

  void add_copy(const Node& node) {
    ir::Values inputs;
    for (const Value* input : node.inputs()) inputs.push_back(copy_of(input));
    Node* twin = graph.add_node(node.op(), inputs, node.origins);
    // From the twin, so that further inputs, such as the indices of experts, are this graph's.
    if (const Substitutes::Entry* entry = substitutes_.find(&node)) {
      Value* other = twin->input(passes::QuantizedReaders::other_operand(node, *entry->weight));
      copies_[node.output()] = readers_.add(*twin, other, *entry->weight, *entry->quantized);
      return;
    }
    for (const ir::Graph& body : node.bodies) twin->bodies.push_back(body.clone());
    for (const auto [from, to] : std::views::zip(node.outputs(), twin->outputs())) copies_[from] = to;
  }

  const Sweep& sweep_;
  std::span<Frontier* const> frontiers_;
  const Substitutes& substitutes_;
  size_t symbols_before_;
  passes::QuantizedReaders readers_{graph};
  std::unordered_map<const Value*, Value*> copies_;
  std::vector<Input> inputs_;
  std::vector<const Value*> outputs_;
};

Sweep::Sweep(const ir::Graph& model, const Host& host, std::string_view task)
    : model_(model),
      host_(host),
      task_(task),
      nodes_(model.sorted_nodes({})),
      positions_(model.value_count()),
      last_reads_(model.value_count()),
      varies_(model.value_count()) {
  const Value* judged = judged_output(model);
  for (const Value* input : model.inputs()) varies_[input->number()] = true;
  for (size_t position = 1; const Node* node : nodes_) {
    bool varies = ir::is_control(node->op()) || std::ranges::contains(node->outputs(), judged);
    for (const Value* input : node->inputs()) {
      varies |= varies_[input->number()];
      last_reads_[input->number()] = position;
    }
    for (const Value* output : node->outputs()) {
      positions_[output->number()] = position;
      varies_[output->number()] = varies;
    }
    ++position;
  }
  if (judged) last_reads_[judged->number()] = SIZE_MAX;
}

Frontiers Sweep::start(std::span<const Sample> samples) const {
  Frontiers frontiers;
  for (const Sample& sample : samples) {
    Frontier& frontier = frontiers.emplace_back(std::vector<int64_t>(model_.signature().symbols.size()));
    const std::vector<ir::TensorView> views(sample.inputs.begin(), sample.inputs.end());
    frontier.symbols.resize(model_.signature().bind(views, frontier.symbols));
    for (const auto [input, tensor] : std::views::zip(model_.inputs(), sample.inputs))
      frontier.values[input] = tensor;
    if (const Value* judged = judged_output(model_); judged && judged->constant())
      frontier.values[judged] = *judged->constant();
  }
  return frontiers;
}

Sweep::Segment Sweep::next(const Value* value) {
  const size_t end = value ? std::max(position_of(value), reached_) : nodes_.size();
  return {std::exchange(reached_, end), end};
}

bool Sweep::contains(Segment segment, const Node* node) const {
  return position_of(node->output()) > segment.begin && position_of(node->output()) <= segment.end;
}

void Sweep::run(Segment segment, std::span<Frontier* const> frontiers, const Substitutes& substitutes,
                const std::function<void(size_t)>& then) const {
  if (frontiers.empty()) return;
  SegmentGraph part(*this, segment, frontiers, substitutes);
  std::optional<Executable> executable;
  if (!part.graph.outputs().empty()) executable.emplace(std::move(part.graph), host_.cpu);
  for (size_t index = 0; Frontier* frontier : frontiers) {
    host_.progress(task_, static_cast<double>(segment.begin) / static_cast<double>(nodes_.size() + 1));
    if (executable) part.run(*executable, *frontier);
    std::erase_if(frontier->values,
                  [&](const auto& entry) { return last_reads_[entry.first->number()] <= segment.end; });
    if (then) then(index++);
  }
}

void Sweep::run(Segment segment, Frontiers& frontiers, const Substitutes& substitutes) const {
  std::vector<Frontier*> all;
  for (Frontier& frontier : frontiers) all.push_back(&frontier);
  run(segment, all, substitutes);
}

std::vector<size_t> in_order_of_reach(const Sweep& sweep, const ir::Graph& model,
                                      std::span<const passes::Layer> layers) {
  std::vector<size_t> order;
  for (size_t index = 0; index < layers.size(); ++index) {
    if (layers[index].input && layers[index].graph == &model) order.push_back(index);
  }
  std::ranges::stable_sort(order, {}, [&](size_t index) { return sweep.position_of(layers[index].input); });
  return order;
}

std::vector<ir::Tensor> judged_outputs(const ir::Graph& model, std::span<const passes::Layer> layers,
                                       std::span<const Sample> samples, const Host& host) {
  Sweep sweep(model, host, "running samples");
  Frontiers frontiers = sweep.start(samples);
  for (const size_t index : in_order_of_reach(sweep, model, layers))
    sweep.run(sweep.next(layers[index].input), frontiers);
  sweep.run(sweep.next(), frontiers);
  std::vector<ir::Tensor> outputs;
  for (const Value* judged = judged_output(model); const Frontier& frontier : frontiers) {
    if (judged) outputs.push_back(frontier.values.at(judged));
  }
  return outputs;
}

}  // namespace tilefuse::calibration
