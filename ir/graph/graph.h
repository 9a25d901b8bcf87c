#pragma once

#include <cstddef>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/graph/op.h"
#include "ir/graph/signature.h"

namespace tilefuse::ir {

class Graph;
class Node;

struct Use {
  Node* node;
  size_t operand;
};

// A tensor in the graph: an input, a constant or a node's output. It is defined once and never changes.
class Value {
 public:
  Value(Type type, size_t number) : type_(std::move(type)), number_(number) {}

  // Below its graph's value_count(). A table by number is far smaller and faster than one by address.
  size_t number() const { return number_; }
  const Type& type() const { return type_; }
  ElementType element() const { return type_.element; }
  const Shape& shape() const { return type_.shape; }
  size_t rank() const { return type_.rank(); }

  // Null for inputs and constants.
  Node* producer() const { return producer_; }
  // The op that computes this value, if it is a T.
  template <class T>
  const T* producer_as() const;
  const Tensor* constant() const { return constant_.get(); }
  // The element of a constant that has just one.
  std::optional<double> scalar() const;

  std::span<const Use> uses() const { return uses_; }
  bool is_graph_output() const { return is_graph_output_; }
  // The one node that reads this value, however often, unless anything else needs it too.
  Node* sole_consumer() const;

 private:
  friend class Graph;

  Type type_;
  size_t number_;
  Node* producer_ = nullptr;
  std::unique_ptr<const Tensor> constant_;
  std::vector<Use> uses_;
  bool is_graph_output_ = false;
};

using Values = std::vector<Value*>;

Types types_of(std::span<Value* const> values);

class Node {
 public:
  Node(Op op, Values inputs, Origins origins);

  const Op& op() const { return op_; }
  const Values& inputs() const { return inputs_; }
  const Values& outputs() const { return outputs_; }
  Value* input(size_t operand) const { return inputs_[operand]; }
  Value* output() const { return outputs_.front(); }
  // An erased node stays addressable, so a pass may keep walking a list that it made earlier.
  bool is_erased() const { return is_erased_; }

  // The graph's revision since which the node, its inputs and the readers of its results have not changed.
  uint64_t revision() const { return revision_; }

  Origins origins;
  std::vector<Graph> bodies;  // Of a control op.

 private:
  friend class Graph;

  Op op_;
  Values inputs_;
  Values outputs_;
  std::vector<size_t> use_positions_;  // Where each operand is in its value's uses, to unlink it at once.
  uint64_t revision_ = 0;
  bool is_erased_ = false;
};

template <class T>
const T* Value::producer_as() const {
  return producer_ ? producer_->op().as<T>() : nullptr;
}

// A typed SSA graph. Nodes have no order but that of their dependencies, so a rewrite needs no
// insertion point: it adds nodes, and replaces a value.
class Graph {
 public:
  Graph() = default;
  Graph(Graph&&) noexcept = default;
  Graph& operator=(Graph&&) noexcept = default;

  // A copy that shares the constants' memory. Its outputs are followed by those in `observed`.
  Graph clone(const Values& observed = {}) const;

  // A number that no other graph has. Moving the graph keeps it.
  uint64_t identity() const { return identity_; }
  // A counter that grows whenever a node's operand or a graph output is set to another value.
  uint64_t revision() const { return revision_; }
  Signature& signature() { return signature_; }
  const Signature& signature() const { return signature_; }
  const Values& inputs() const { return inputs_; }
  const Values& outputs() const { return outputs_; }
  size_t value_count() const { return values_.size(); }
  // The nodes whose ops are in ir/ops/control.h. Other nodes may use the symbols that these bind without
  // reading their results. So these are never erased, and run as early as they can, in the order in which
  // they were added.
  const std::vector<Node*>& controls() const { return controls_; }

  Value* add_input(std::string name, Type type);
  void add_output(std::string name, Value* value);
  Value* add_constant(Tensor tensor);
  // Infers the outputs' types, and throws if the op cannot take these inputs.
  Node* add_node(Op op, Values inputs, Origins origins);
  // add_node, for an op with one output.
  Value* add(Op op, Values inputs, Origins origins = {});

  // Makes all that reads `from` read `to`, and erases whatever that leaves unused.
  void replace(Value* from, Value* to);
  void set_input(Node* node, size_t operand, Value* value);
  void set_output(size_t position, Value* value);
  // Erases the value's producer if nothing needs it, and so on upwards. An unused constant is freed.
  void erase_if_unused(Value* value);
  // Erases everything that the outputs do not depend on.
  void erase_dead_code();

  // The nodes that the outputs depend on, each after its inputs. The order depends on the structure alone.
  // After the controls, the producers of `first` come as early as they can, in that order.
  std::vector<Node*> sorted_nodes(Values first = {}) const;
  // The same, remembered until the graph changes, since most passes change nothing.
  std::vector<Node*> sorted_nodes();

 private:
  static uint64_t new_identity();

  Value* add_value(Type type) { return &values_.emplace_back(std::move(type), values_.size()); }
  void link(Node* node, size_t operand);
  void unlink(Node* node, size_t operand);
  void touch(Node* node) const;
  void advance_revision();

  Signature signature_;
  Values inputs_;
  Values outputs_;
  std::unordered_multimap<const Value*, size_t> output_positions_;
  std::vector<Node*> controls_;
  std::deque<Value> values_;
  std::deque<Node> nodes_;
  std::vector<Node*> known_order_;  // Empty if it is not known.
  uint64_t identity_ = new_identity();
  uint64_t revision_ = 0;
};

}  // namespace tilefuse::ir
