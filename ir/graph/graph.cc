#include "ir/graph/graph.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <ranges>

#include "ir/ops/control.h"

namespace tilefuse::ir {

std::optional<double> Value::scalar() const {
  if (!constant_ || constant_->count() != 1) return std::nullopt;
  return constant_->get({}).as_real();
}

Node* Value::sole_consumer() const {
  if (is_graph_output_ || uses_.empty()) return nullptr;
  Node* first = uses_.front().node;
  return std::ranges::all_of(uses_, [&](const Use& use) { return use.node == first; }) ? first : nullptr;
}

Types types_of(std::span<Value* const> values) {
  Types types;
  types.reserve(values.size());
  for (const Value* value : values) types.push_back(value->type());
  return types;
}

Node::Node(Op op, Values inputs, Origins origins)
    : origins(std::move(origins)), op_(std::move(op)), inputs_(std::move(inputs)) {}

uint64_t Graph::new_identity() {
  static constinit std::atomic<uint64_t> count = 0;
  return ++count;
}

Graph Graph::clone(const Values& observed) const {
  Graph copy;
  copy.signature_ = {.symbols = signature_.symbols, .checks = signature_.checks};
  Values copies(value_count());
  const auto copy_of = [&](const Value* value) {
    Value*& own = copies[value->number()];
    return own ? own : own = copy.add_constant(*value->constant());
  };
  for (const auto [port, input] : std::views::zip(signature_.inputs, inputs_))
    copies[input->number()] = copy.add_input(port.name, port.type);
  for (const Node* node : sorted_nodes({})) {
    Node* twin = copy.add_node(
        node->op(), std::ranges::to<Values>(node->inputs() | std::views::transform(copy_of)), node->origins);
    for (const Graph& body : node->bodies) twin->bodies.push_back(body.clone());
    for (const auto [from, to] : std::views::zip(node->outputs(), twin->outputs()))
      copies[from->number()] = to;
  }
  for (const auto [port, output] : std::views::zip(signature_.outputs, outputs_))
    copy.add_output(port.name, copy_of(output));
  for (const auto [number, value] : std::views::enumerate(observed))
    copy.add_output(fmt::format("observed {}", number), copy_of(value));
  return copy;
}

Value* Graph::add_input(std::string name, Type type) {
  signature_.inputs.push_back({std::move(name), type});
  return inputs_.emplace_back(add_value(std::move(type)));
}

void Graph::add_output(std::string name, Value* value) {
  signature_.outputs.push_back({std::move(name), value->type()});
  outputs_.emplace_back();
  set_output(outputs_.size() - 1, value);
}

Value* Graph::add_constant(Tensor tensor) {
  Value* value = add_value({tensor.type, shape_of(tensor.shape)});
  value->constant_ = std::make_unique<const Tensor>(std::move(tensor));
  return value;
}

Node* Graph::add_node(Op op, Values inputs, Origins origins) {
  Types types = op.infer(types_of(inputs), origins, signature_.checks);
  Node* node = &nodes_.emplace_back(std::move(op), std::move(inputs), std::move(origins));
  touch(node);
  node->use_positions_.resize(node->inputs_.size());
  for (size_t operand = 0; operand < node->inputs_.size(); ++operand) link(node, operand);
  for (Type& type : types) node->outputs_.emplace_back(add_value(std::move(type)))->producer_ = node;
  if (is_control(node->op())) {
    controls_.push_back(node);
    known_order_.clear();
  }
  return node;
}

Value* Graph::add(Op op, Values inputs, Origins origins) {
  return add_node(std::move(op), std::move(inputs), std::move(origins))->output();
}

void Graph::touch(Node* node) const {
  if (node) node->revision_ = revision_ + 1;
}

void Graph::advance_revision() {
  ++revision_;
  known_order_.clear();
}

void Graph::link(Node* node, size_t operand) {
  touch(node->inputs_[operand]->producer_);
  std::vector<Use>& uses = node->inputs_[operand]->uses_;
  node->use_positions_[operand] = uses.size();
  uses.push_back({node, operand});
}

void Graph::unlink(Node* node, size_t operand) {
  touch(node->inputs_[operand]->producer_);
  std::vector<Use>& uses = node->inputs_[operand]->uses_;
  const size_t position = node->use_positions_[operand];
  const Use moved = uses[position] = uses.back();
  moved.node->use_positions_[moved.operand] = position;
  uses.pop_back();
}

void Graph::set_input(Node* node, size_t operand, Value* value) {
  unlink(node, operand);
  node->inputs_[operand] = value;
  link(node, operand);
  touch(node);
  advance_revision();
}

void Graph::set_output(size_t position, Value* value) {
  if (Value* old = std::exchange(outputs_[position], value)) {
    auto entry = output_positions_.equal_range(old).first;
    while (entry->second != position) ++entry;
    output_positions_.erase(entry);
    old->is_graph_output_ = output_positions_.contains(old);
    touch(old->producer_);
  }
  output_positions_.emplace(value, position);
  value->is_graph_output_ = true;
  touch(value->producer_);
  advance_revision();
}

void Graph::replace(Value* from, Value* to) {
  if (from == to) return;
  while (!from->uses_.empty()) set_input(from->uses_.back().node, from->uses_.back().operand, to);
  while (from->is_graph_output_) set_output(output_positions_.equal_range(from).first->second, to);
  erase_if_unused(from);
}

void Graph::erase_if_unused(Value* value) {
  const auto unused = [](const Value* candidate) {
    return candidate->uses_.empty() && !candidate->is_graph_output_;
  };
  Values pending{value};
  while (!pending.empty()) {
    Value* next = pending.back();
    pending.pop_back();
    if (unused(next)) next->constant_.reset();
    Node* node = next->producer_;
    if (!node || node->is_erased_ || is_control(node->op()) || !std::ranges::all_of(node->outputs_, unused))
      continue;
    node->is_erased_ = true;
    for (size_t operand = 0; operand < node->inputs_.size(); ++operand) {
      unlink(node, operand);
      pending.push_back(node->inputs_[operand]);
    }
  }
}

void Graph::erase_dead_code() {
  for (Value& value : values_) erase_if_unused(&value);
}

std::vector<Node*> Graph::sorted_nodes() {
  if (known_order_.empty()) known_order_ = sorted_nodes({});
  return known_order_;
}

std::vector<Node*> Graph::sorted_nodes(Values first) const {
  // Depth first, with a stack of its own: a deep model would overflow the thread's.
  struct Frame {
    Node* node;
    size_t next_operand;
  };
  std::vector<Node*> order;
  std::vector<Frame> stack;
  std::vector<bool> seen(value_count());
  const auto enter = [&](const Value* value) {
    Node* node = value->producer_;
    if (!node || seen[value->number()]) return;
    for (const Value* output : node->outputs_) seen[output->number()] = true;
    stack.push_back({node, 0});
  };
  for (const auto [position, control] : std::views::enumerate(controls_))
    first.insert(first.begin() + position, control->output());
  first.insert(first.end(), outputs_.begin(), outputs_.end());
  for (const Value* root : first) {
    enter(root);
    while (!stack.empty()) {
      Frame& frame = stack.back();
      if (frame.next_operand < frame.node->inputs_.size()) {
        enter(frame.node->inputs_[frame.next_operand++]);
      } else {
        order.push_back(frame.node);
        stack.pop_back();
      }
    }
  }
  return order;
}

}  // namespace tilefuse::ir
