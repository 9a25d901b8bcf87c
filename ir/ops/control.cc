#include "ir/ops/control.h"

#include <algorithm>
#include <ranges>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ir {
namespace {

void require_scalar(const Type& type, ElementType element, std::string_view role) {
  if (type != Type{element})
    fail(ErrorKind::kInvalidModel, "its {} is {}, but must be one {}", role, type, element);
}

Types checked(const Types& results) {
  if (results.empty()) fail(ErrorKind::kInvalidModel, "it has no outputs");
  return results;
}

// A tensor that grows along its first axis, in amortized linear time.
class Stack {
 public:
  bool has_shape() const { return whole_.rank() > 0; }
  const TensorView& view() const { return whole_; }

  void append(const TensorView& rows) {
    if (rows.rank() == 0 || is_sub_byte(rows.type))
      fail(ErrorKind::kInvalidPlan, "a loop cannot append such a tensor");
    Extents shape = rows.shape;
    if (has_shape()) {
      if (rows.type != whole_.type ||
          !std::ranges::equal(shape | std::views::drop(1), whole_.shape | std::views::drop(1))) {
        fail(ErrorKind::kInvalidArgument,
             "a turn gives {}{}, which cannot follow the {}{} of those before it", rows.type,
             format_list(shape), whole_.type, format_list(whole_.shape));
      }
      shape[0] += whole_.shape[0];
    }
    byte_count(rows.type, shape);
    bytes_.insert(bytes_.end(), rows.data, rows.data + bytes_of(rows.type, rows.count()));
    whole_ = TensorView::dense(rows.type, shape, bytes_.data());
  }

 private:
  TensorView whole_;
  std::vector<std::byte> bytes_;
};

TensorView as_one_row(const TensorView& tensor) {
  Extents shape{1};
  for (const int64_t size : tensor.shape) shape.push_back(size);
  return TensorView::dense(tensor.type, shape, tensor.data);
}

// After no turn, the sizes that only a turn could have told are 0.
TensorView empty_stack(const Type& type, Bindings symbols) {
  Extents shape{0};
  for (const Size& size : type.shape | std::views::drop(1))
    shape.push_back(size.symbol_count() <= symbols.size() ? size.evaluate(symbols) : 0);
  return TensorView::dense(type.element, shape, nullptr);
}

}  // namespace

void ControlOp::evaluate(const Evaluation& /*evaluation*/) {
  fail(ErrorKind::kInternal, "an op that decides sizes has no plain evaluation");
}

Types Measure::infer(Inference& inference) const {
  const Type& input = inference.only_input();
  if (is_float(input.element) || input.rank() != 1 || input.shape[0] != std::ssize(results))
    fail(ErrorKind::kInvalidModel, "{} does not hold {} integers", input, results.size());
  return checked(results);
}

void Measure::run(const Control& control) {
  const TensorView& input = control.inputs.front();
  std::vector<TensorView> sizes;
  for (int64_t i = 0; i < input.count(); ++i) {
    const auto x = static_cast<int64_t>(
        std::clamp<Integer>(input.get({i}).as_integer(), -kMaxTensorBytes, kMaxTensorBytes));
    sizes.push_back(TensorView::dense(ElementType::kBool,
                                      {0, std::max<int64_t>(x, 0), std::max<int64_t>(-x, 0)}, nullptr));
  }
  control.allocate(sizes);
}

Types If::infer(Inference& inference) const {
  require_scalar(inference.inputs_at_least(1).front(), ElementType::kBool, "condition");
  return checked(results);
}

void If::run(const Control& control) {
  control.call(control.inputs.front().get({}).as_integer() != 0 ? 0 : 1, control.inputs, control.allocate);
}

Types Loop::infer(Inference& inference) const {
  if (carried < 0 || carried > std::ssize(results))
    fail(ErrorKind::kInvalidModel, "it carries {} values, but has {} outputs", carried, results.size());
  const std::span<const Type> inputs = inference.inputs_at_least(kFirstCarried + carried);
  require_scalar(inputs[kTurns], ElementType::kInt64, "number of turns");
  require_scalar(inputs[kCondition], ElementType::kBool, "condition");
  for (const Type& scanned : results | std::views::drop(carried)) {
    if (scanned.rank() == 0 || is_sub_byte(scanned.element))
      fail(ErrorKind::kUnsupported, "a scanned output cannot be {}", scanned);
  }
  if (std::ranges::any_of(appended, [&](int64_t i) { return i < 0 || i >= carried; }))
    fail(ErrorKind::kInvalidModel, "it appends to a value that it does not carry");
  return checked(results);
}

void Loop::run(const Control& control) const {
  std::vector<TensorView> arguments(control.inputs.begin(), control.inputs.end());
  int64_t turn = 0;
  arguments[kTurns] = TensorView::dense(ElementType::kInt64, {}, &turn);
  const std::span<TensorView> state = std::span(arguments).subspan(kCondition, 1 + carried);

  // Each turn reads what the last one wrote, so they take two sets of memory in turn.
  std::vector<TensorView> outputs(1 + results.size());
  std::vector<GrowingBuffer> memory(2 * outputs.size());
  const Allocate allocate = [&](std::span<TensorView> tensors) {
    if (tensors.size() != outputs.size() || tensors[0].type != ElementType::kBool || tensors[0].count() != 1)
      fail(ErrorKind::kInvalidPlan, "a loop's body does not give a condition and the loop's outputs");
    for (size_t i = 0; i < tensors.size(); ++i) {
      tensors[i].data = memory[2 * i + turn % 2].reserve(byte_count(tensors[i].type, tensors[i].shape));
      outputs[i] = tensors[i];
    }
  };
  std::vector<Stack> stacks(results.size());
  for (const int64_t i : appended) stacks[i].append(state[1 + i]);
  for (; turn < control.inputs[kTurns].get({}).as_integer() && state[0].get({}).as_integer() != 0; ++turn) {
    control.call(0, arguments, allocate);
    std::ranges::copy(std::span(outputs).first(state.size()), state.begin());
    for (const int64_t i : appended) {
      stacks[i].append(outputs[1 + i]);
      state[1 + i] = stacks[i].view();
    }
    for (size_t i = carried; i < stacks.size(); ++i) stacks[i].append(as_one_row(outputs[1 + i]));
  }

  std::vector<TensorView> finals(state.begin() + 1, state.end());
  for (size_t i = carried; i < stacks.size(); ++i)
    finals.push_back(stacks[i].has_shape() ? stacks[i].view() : empty_stack(results[i], control.symbols));
  std::vector<TensorView> targets = finals;
  control.allocate(targets);
  for (const auto [from, to] : std::views::zip(finals, targets))
    std::copy_n(from.data, bytes_of(from.type, from.count()), to.data);
}

std::optional<size_t> body_count(const Op& op) {
  if (op.as<Measure>()) return Measure::kBodies;
  if (op.as<If>()) return If::kBodies;
  return op.as<Loop>() ? std::optional(Loop::kBodies) : std::nullopt;
}

void run_control(const Op& op, const Control& control) {
  if (const auto* loop = op.as<Loop>()) return loop->run(control);
  op.as<If>() ? If::run(control) : Measure::run(control);
}

}  // namespace tilefuse::ir
