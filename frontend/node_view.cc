#include "frontend/node_view.h"

#include <algorithm>
#include <ranges>

#include "ir/graph/folding.h"
#include "ir/ops/control.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::frontend {
namespace {

// Whether a <= b comes out the same in every run.
bool is_decided(const ir::Size& a, const ir::Size& b) {
  return ir::always_at_most(a, b) || ir::always_at_most(b + 1, a);
}

}  // namespace

NodeView::NodeView(ir::Graph& graph, std::string name, int64_t opset, OnnxValues inputs,
                   OnnxAttributes attributes, std::vector<bool> named_outputs, ImportState& state)
    : graph_(graph),
      name_(std::move(name)),
      origins_{name_},
      opset_(opset),
      inputs_(std::move(inputs)),
      was_read_(inputs_.size()),
      attributes_(std::move(attributes)),
      named_outputs_(std::move(named_outputs)),
      symbols_(std::make_shared<Symbols>(state.graph_path + name_)),
      state_(state) {}

NodeView NodeView::delegate(int64_t opset, const ir::Values& inputs, OnnxAttributes attributes,
                            size_t output_count) const {
  NodeView view(graph_, name_, opset, as_values(inputs), std::move(attributes),
                std::vector(output_count, true), state_);
  view.symbols_ = symbols_;
  return view;
}

NodeView NodeView::within(ir::Graph& body) const {
  NodeView view(body, name_, opset_, {}, {}, {}, state_);
  view.symbols_ = symbols_;
  return view;
}

bool NodeView::has_optional_outputs() const {
  return std::ranges::contains(named_outputs_ | std::views::drop(1), true);
}

const OnnxValue& NodeView::value(size_t position) {
  if (!has_input(position)) fail(ErrorKind::kInvalidModel, "its input {} is missing", position);
  was_read_[position] = true;
  return inputs_[position];
}

ir::Value* NodeView::optional_input(size_t position) {
  return has_input(position) ? input(position) : nullptr;
}

ir::Value* NodeView::nonempty_input(size_t position) {
  ir::Value* value = optional_input(position);
  return value && value->type().count() != 0 ? value : nullptr;
}

ir::Value* NodeView::input(size_t position) {
  const auto* tensor = std::get_if<ir::Value*>(&value(position));
  return tensor ? *tensor : as_tensor(value(position), fmt::format("its input {}", position));
}

ir::Value* NodeView::text_input(size_t position) {
  const auto* text = std::get_if<Text>(&value(position));
  if (!text)
    fail(ErrorKind::kInvalidModel, "its input {} is {}, but must hold strings", position,
         kind_of(value(position)));
  return text->ids;
}

void NodeView::read_text_as_ids() {
  for (OnnxValue& input : inputs_) {
    if (const auto* text = std::get_if<Text>(&input)) input = OnnxValue(text->ids);
  }
}

Text NodeView::text(const StringTensor& tensor) {
  std::vector<int64_t> ids;
  for (const std::string& string : tensor.strings) ids.push_back(intern(string));
  const ir::Extents shape(tensor.shape);
  if (ir::byte_count(ElementType::kInt64, shape) != ir::bytes_of(ElementType::kInt64, std::ssize(ids)))
    fail(ErrorKind::kInvalidModel, "a tensor of the shape {} has {} strings", format_list(shape), ids.size());
  const ir::Tensor borrowed{ir::TensorView::dense(ElementType::kInt64, shape, ids.data())};
  return {constant(borrowed.cast(borrowed.type))};
}

std::optional<ElementType> NodeView::widen_half_inputs() {
  std::optional<ElementType> half;
  inputs_ = with_tensors(std::move(inputs_), [&](ir::Value* input) {
    if (!is_float(input->element()) || bits_of(input->element()) != 16) return input;
    half = input->element();
    return cast(input, ElementType::kFloat32);
  });
  return half;
}

ir::Values NodeView::inputs() {
  ir::Values all{input(0)};
  for (size_t position = 1; position < inputs_.size(); ++position) all.push_back(input(position));
  return all;
}

std::optional<std::vector<ir::Size>> NodeView::list(std::string_view name, int64_t since, size_t position) {
  if (opset_ < since) {
    const auto numbers = optional_attribute<std::vector<int64_t>>(name);
    return numbers ? std::optional(std::vector<ir::Size>(numbers->begin(), numbers->end())) : std::nullopt;
  }
  ir::Value* value = optional_input(position);
  return value ? std::optional(sizes_in(value, name)) : std::nullopt;
}

void NodeView::refuse_attribute(std::string_view name, std::string_view fault) {
  fail(ErrorKind::kInvalidModel, "its attribute {} {}", quote(name), fault);
}

void NodeView::refuse_leftovers() const {
  if (!attributes_.empty()) {
    fail(ErrorKind::kUnsupported, "the attribute {} is not supported", quote(attributes_.begin()->first));
  }
  for (size_t position = 0; position < inputs_.size(); ++position) {
    if (has_input(position) && !was_read_[position])
      fail(ErrorKind::kUnsupported, "input {} is not supported", position);
  }
}

ir::Value* NodeView::add(const ir::Op& op, const ir::Values& inputs) {
  const ir::Node* node = graph_.add_node(op, inputs, origins_);
  // Large results are left to the passes, so that the reference run does not share that work.
  ir::Value* folded = ir::fold(graph_, *node, ir::kMaxTrackedElements * sizeof(int64_t));
  return folded ? folded : node->output();
}

ir::Value* NodeView::apply(ir::Function function, const ir::Values& inputs) {
  return add(ir::Elementwise{function}, inputs);
}

ir::Value* NodeView::cast(ir::Value* value, ElementType type) {
  return value->element() == type ? value : add(ir::Elementwise{ir::Function::kCast, type}, {value});
}

void NodeView::require_broadcasts_to(const ir::Value* part, const ir::Value* whole) {
  const std::string complaint = fmt::format("{} does not broadcast to {}", part->type(), whole->type());
  if (part->rank() > whole->rank()) fail(ErrorKind::kInvalidModel, "{}", complaint);
  const ir::Shape both = inference().broadcast(part->shape(), whole->shape());
  for (size_t axis = 0; axis < both.size(); ++axis)
    require_equal(both[axis], whole->shape()[axis], complaint);
}

bool NodeView::guard(const ir::Size& a, const ir::Size& b, bool usually, std::string_view question) {
  if (is_decided(a, b)) return ir::always_at_most(a, b);
  const std::optional<int64_t> margin = evaluate(b - a, state_.hints);
  const bool holds = margin ? margin >= 0 : usually;
  const auto [low, high] = holds ? std::pair(a, b) : std::pair(b + 1, a);
  require_at_most(
      low, high,
      fmt::format(
          "the plan is specialized on whether {}, and this run needs another, compiled with a hint for {}",
          question, quote_list(symbol_names(b - a))));
  state_.guards.push_back({high - low});
  return holds;
}

bool NodeView::guard_rank(const ir::Size& a, const ir::Size& b, bool usually, std::string_view question) {
  const bool is_guess = !is_decided(a, b) && !evaluate(b - a, state_.hints);
  if (is_guess && state_.wants_probe && &graph_ == state_.main_graph) throw ProbeEnd();
  if (is_guess && state_.doubt.empty()) {
    state_.doubt = fmt::format("node {} had to guess whether {}, so give a hint for {}", quote(name_),
                               question, quote_list(symbol_names(b - a)));
  }
  const bool holds = guard(a, b, usually, question);
  if (!is_decided(a, b)) state_.guards.back().can_be_probed = &graph_ == state_.main_graph;
  return holds;
}

ir::Value* NodeView::reshape(ir::Value* value, const ir::Shape& shape) {
  return value->shape() == shape ? value : add(ir::Reshape{shape}, {value});
}

ir::Value* NodeView::scalar(double value, const ir::Value* like) {
  return constant(ir::Tensor::scalar(like->element(), ir::Scalar::real(value)));
}

ir::Value* NodeView::sizes(const ir::Shape& shape, std::vector<ir::Size> elements) {
  return ir::add_sizes(graph_, {ElementType::kInt64, shape}, std::move(elements), origins_);
}

ir::Size NodeView::new_symbol() {
  return graph_.signature().add_symbol(fmt::format("{}[{}]", symbols_->prefix, symbols_->count++));
}

ir::Values NodeView::add_control(const ir::Op& op, const ir::Values& inputs, std::vector<ir::Graph> bodies) {
  ir::Node* node = graph_.add_node(op, inputs, origins_);
  node->bodies = std::move(bodies);
  return node->outputs();
}

std::vector<NodeView::Difference> NodeView::measure(ir::Value* vector) {
  const auto earlier = std::ranges::find_if(
      vector->uses(), [](const ir::Use& use) { return use.node->op().as<ir::Measure>(); });
  ir::Measure op;
  if (earlier != vector->uses().end()) {
    op = *earlier->node->op().as<ir::Measure>();
  } else {
    const std::optional<ir::Shape> formulas = ir::known_sizes(*vector);
    for (int64_t i = 0; i < vector->shape()[0].constant_term(); ++i) {
      const bool may_be_negative = !formulas || !ir::always_at_most(0, (*formulas)[i]);
      op.results.push_back({ElementType::kBool, {0, new_symbol(), may_be_negative ? new_symbol() : 0}});
    }
    add_control(op, {vector}, {});
  }
  std::vector<Difference> elements;
  for (const ir::Type& result : op.results) elements.emplace_back(result.shape[1], result.shape[2]);
  return elements;
}

// It decides a rank, or a number of axes, so the graph is specialized on it.
int64_t NodeView::length_of_list(const ir::Size& length, std::string_view role) {
  if (length.constant()) return length.constant_term();
  // What has no hint is most often one index, sliced out of a vector.
  const int64_t taken = evaluate(length, state_.hints).value_or(1);
  guard_rank(1, is_equal(length, taken), true, fmt::format("its {} has the length {}", role, taken));
  return taken;
}

std::vector<NodeView::Difference> NodeView::differences_in(ir::Value* value, std::string_view role) {
  std::vector<Difference> elements;
  if (const std::optional<ir::Shape> known = ir::known_sizes(*value)) {
    for (const ir::Size& size : *known) elements.emplace_back(size, 0);
    return elements;
  }
  const int64_t count = length_of_list(value->type().count(), role);
  if (is_float(value->element()) || count > ir::kMaxTrackedElements) {
    fail(ErrorKind::kUnsupported, "its {} is {}, where only up to {} integers are supported", role,
         value->type(), ir::kMaxTrackedElements);
  }
  if (count == 0) return {};
  if (value->constant()) return differences_in(cast(value, ElementType::kInt64), role);
  // A shape is often joined from parts, most of which are known.
  if (value->producer_as<ir::Reshape>()) {
    ir::Value* source = value->producer()->input(0);
    if (ir::fixed(source->shape()) && source->rank() == 1) return differences_in(source, role);
  }
  if (!value->producer_as<ir::Concat>() || value->rank() != 1 || !ir::fixed(value->shape()))
    return measure(reshape(value, {count}));
  for (ir::Value* part : value->producer()->inputs())
    std::ranges::copy(differences_in(part, role), std::back_inserter(elements));
  return elements;
}

std::vector<ir::Size> NodeView::sizes_in(ir::Value* value, std::string_view role) {
  std::vector<ir::Size> sizes;
  for (const auto& [positive, negative] : differences_in(value, role)) sizes.push_back(positive - negative);
  return sizes;
}

ir::Size NodeView::size_in(ir::Value* value, std::string_view role) {
  const std::vector<ir::Size> sizes = sizes_in(value, role);
  if (sizes.size() != 1)
    fail(ErrorKind::kInvalidModel, "its {} must be one number, not {}", role, value->type());
  return sizes.front();
}

ir::Shape NodeView::extents_in(ir::Value* value, std::string_view role) {
  ir::Shape extents;
  for (const auto& [positive, negative] : differences_in(value, role)) {
    require_at_most(0, positive - negative, fmt::format("its {} is negative", role));
    extents.push_back(positive);
  }
  return extents;
}

ir::Shape NodeView::named(ir::Shape sizes) {
  const auto is_long = [](const ir::Size& size) { return !size.constant() && !size.as_symbol(); };
  const auto formulas = std::ranges::to<ir::Shape>(sizes | std::views::filter(is_long));
  if (formulas.empty()) return sizes;
  const std::vector<Difference> names = measure(this->sizes({std::ssize(formulas)}, formulas));
  for (auto name = names.begin(); ir::Size& size : sizes) {
    if (!is_long(size)) continue;
    size = name->first - name->second;
    ++name;
  }
  return sizes;
}

int64_t require_constant(const ir::Size& size, std::string_view role) {
  if (!size.constant())
    fail(ErrorKind::kUnsupported, "its {} is {}, but only a constant is supported", role, size);
  return size.constant_term();
}

int64_t resolve_axis(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count)
    fail(ErrorKind::kInvalidModel, "a tensor of rank {} has no axis {}", rank, axis);
  return axis < 0 ? axis + count : axis;
}

ir::Axes resolve_axes(const std::vector<ir::Size>& axes, size_t rank) {
  ir::Axes resolved;
  for (const ir::Size& axis : axes) {
    const int64_t next = resolve_axis(require_constant(axis, "axis"), rank);
    if (std::ranges::contains(resolved, next))
      fail(ErrorKind::kInvalidModel, "axis {} is listed twice", next);
    resolved.push_back(next);
  }
  return resolved;
}

}  // namespace tilefuse::frontend
