#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/import_state.h"
#include "frontend/onnx/model.h"
#include "ir/graph/graph.h"

namespace tilefuse::frontend {

// One ONNX node as its operator's importer sees it, with the means to spell it in the IR's ops.
// It notes which inputs and attributes are asked for, so that none can be silently ignored.
class NodeView {
 public:
  NodeView(ir::Graph& graph, std::string name, int64_t opset, OnnxValues inputs, OnnxAttributes attributes,
           std::vector<bool> named_outputs, ImportState& state);

  int64_t opset() const { return opset_; }
  const std::string& name() const { return name_; }
  size_t input_count() const { return inputs_.size(); }
  // With those that an empty name omits.
  size_t output_count() const { return named_outputs_.size(); }
  // Whether the model asks for any output after the first.
  bool has_optional_outputs() const;
  // The sequence number for the model's next collective.
  int64_t next_collective() { return ++state_.collective_count; }

  bool has_input(size_t position) const {
    return position < inputs_.size() && !is_omitted(inputs_[position]);
  }
  // An input of any kind. Those below must be tensors of numbers.
  const OnnxValue& value(size_t position);
  ir::Value* input(size_t position);
  ir::Value* optional_input(size_t position);
  // For an operator that takes an empty tensor for an omitted one.
  ir::Value* nonempty_input(size_t position);
  // Casts the float16 and bfloat16 inputs to float32, before they are asked for. Gives their type, if any.
  std::optional<ElementType> widen_half_inputs();
  // All of them, and at least one.
  ir::Values inputs();

  bool is_text(size_t position) const {
    return has_input(position) && std::holds_alternative<Text>(inputs_[position]);
  }
  // The ids of an input of strings.
  ir::Value* text_input(size_t position);
  // Lets `input` give such ids too.
  void read_text_as_ids();
  int64_t intern(std::string_view text) { return state_.strings.intern(text); }
  Text text(const StringTensor& tensor);

  // Whether it is there, and has not been asked for yet.
  bool has_attribute(std::string_view name) const { return attributes_.contains(name); }
  template <class T>
  bool has_attribute(std::string_view name) const {
    return has_attribute(name) && std::holds_alternative<T>(attributes_.find(name)->second);
  }
  template <class T>
  std::optional<T> optional_attribute(std::string_view name) {
    const auto found = attributes_.find(name);
    if (found == attributes_.end()) return std::nullopt;
    T* value = std::get_if<T>(&found->second);
    if (!value) refuse_attribute(name, "has the wrong type");
    std::optional<T> result = std::move(*value);
    attributes_.erase(found);
    return result;
  }
  template <class T>
  T attribute(std::string_view name) {
    std::optional<T> value = optional_attribute<T>(name);
    if (!value) refuse_attribute(name, "is missing");
    return std::move(*value);
  }
  int64_t integer(std::string_view name, int64_t fallback) {
    return optional_attribute<int64_t>(name).value_or(fallback);
  }
  float real(std::string_view name, float fallback) {
    return optional_attribute<float>(name).value_or(fallback);
  }
  bool flag(std::string_view name, bool fallback = false) { return integer(name, fallback) != 0; }

  // A list that is the attribute `name` before opset `since`, and an input from then on.
  std::optional<std::vector<ir::Size>> list(std::string_view name, int64_t since, size_t position);

  // The elements of a small integer tensor, on which a shape depends. If only a run can tell them, they
  // become new symbols, and the plan gains a stage. `role` is for errors.
  std::vector<ir::Size> sizes_in(ir::Value* value, std::string_view role);
  ir::Size size_in(ir::Value* value, std::string_view role);
  // The same for sizes that may not be negative, which makes for simpler formulas.
  ir::Shape extents_in(ir::Value* value, std::string_view role);
  // Replaces each size that is neither a constant nor a symbol with new symbols, so that later products of it
  // stay short. This adds a stage too.
  ir::Shape named(ir::Shape sizes);
  // What the names of its symbols start with. No other node of the model has the same.
  std::string symbol_prefix() const { return symbols_->prefix; }
  // For a result of the control op that is added next.
  ir::Size new_symbol();
  ir::Values add_control(const ir::Op& op, const ir::Values& inputs, std::vector<ir::Graph> bodies);
  OnnxValues inline_graph(const Subgraph& source, const OnnxValues& inputs, const OnnxValues& captures) {
    return source.import(graph_, inputs, captures);
  }
  // For an operator that is spelled through another: a node of this name, with other operands.
  NodeView delegate(int64_t opset, const ir::Values& inputs, OnnxAttributes attributes,
                    size_t output_count) const;
  // A view of this node that adds its ops to `body`, such as a loop's.
  NodeView within(ir::Graph& body) const;

  // Throws kUnsupported if an input or an attribute was never asked for.
  void refuse_leftovers() const;

  // These fold at once what is small and known, because later shapes may depend on it.
  ir::Value* add(const ir::Op& op, const ir::Values& inputs);
  // For an op with several outputs, which is never folded.
  ir::Values add_all(const ir::Op& op, const ir::Values& inputs) {
    return graph_.add_node(op, inputs, origins_)->outputs();
  }
  ir::Value* apply(ir::Function function, const ir::Values& inputs);
  ir::Value* cast(ir::Value* value, ElementType type);

  ir::Value* reshape(ir::Value* value, const ir::Shape& shape);
  ir::Value* constant(ir::Tensor tensor) { return graph_.add_constant(std::move(tensor)); }
  // A scalar of the same element type as `like`.
  ir::Value* scalar(double value, const ir::Value* like);
  ir::Value* sizes(const ir::Shape& shape, std::vector<ir::Size> elements);

  // Demands on sizes that the ops themselves do not make.
  void check(const ir::Op& op, const ir::Values& inputs) {
    op.infer(ir::types_of(inputs), origins_, graph_.signature().checks);
  }
  void require_broadcasts_to(const ir::Value* part, const ir::Value* whole);
  void require_equal(const ir::Size& a, const ir::Size& b, std::string_view complaint) {
    inference().require_equal(a, b, complaint);
  }
  void require_at_most(const ir::Size& a, const ir::Size& b, std::string_view complaint) {
    inference().require_at_most(a, b, complaint);
  }

  // Whether a <= b, for an operator whose spelling depends on that. If only a run can tell, the answer
  // follows from the hints or is the usual one, and the graph gains a guard. `question` is for its message.
  bool guard(const ir::Size& a, const ir::Size& b, bool usually, std::string_view question);
  // The same where the answer decides a rank, so that a wrong guess may make later nodes look invalid.
  bool guard_rank(const ir::Size& a, const ir::Size& b, bool usually, std::string_view question);

 private:
  struct Symbols {
    std::string prefix;
    int count = 0;
  };

  // An integer as first - second, since it may be negative and a symbol may not.
  using Difference = std::pair<ir::Size, ir::Size>;

  std::vector<Difference> differences_in(ir::Value* value, std::string_view role);
  int64_t length_of_list(const ir::Size& length, std::string_view role);
  std::vector<Difference> measure(ir::Value* vector);
  ir::Inference inference() { return {{}, origins_, graph_.signature().checks}; }
  [[noreturn]] static void refuse_attribute(std::string_view name, std::string_view fault);

  ir::Graph& graph_;
  std::string name_;
  ir::Origins origins_;
  int64_t opset_;
  OnnxValues inputs_;
  std::vector<bool> was_read_;
  OnnxAttributes attributes_;  // Those not yet asked for.
  std::vector<bool> named_outputs_;
  std::shared_ptr<Symbols> symbols_;  // With all the views of this node.
  ImportState& state_;
};

int64_t require_constant(const ir::Size& size, std::string_view role);

// Turns an axis that may count from the end into one that does not.
int64_t resolve_axis(int64_t axis, size_t rank);
// The same for several, which must differ. Their order is kept.
ir::Axes resolve_axes(const std::vector<ir::Size>& axes, size_t rank);

}  // namespace tilefuse::frontend
