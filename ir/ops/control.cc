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

// What a loop's body has given for one scanned output, turn after turn.
class Stack {
 public:
  void push(const TensorView& tensor) {
    if (turns_++ == 0) item_ = tensor;
    if (tensor.shape != item_.shape) {
      fail(ErrorKind::kInvalidArgument, "a scanned output was {} in the first turn, but is now {}",
           format_list(item_.shape), format_list(tensor.shape));
    }
    bytes_.insert(bytes_.end(), tensor.data, tensor.data + bytes_of(tensor.type, tensor.count()));
  }

  // After no turn, the sizes that only a turn could have told are 0.
  TensorView view(const Type& type, Bindings symbols) const {
    Extents shape{turns_};
    for (size_t axis = 0; axis < (turns_ > 0 ? item_.rank() : type.rank() - 1); ++axis) {
      const auto size_if_known = [&](const Size& size) {
        return size.symbol_count() <= symbols.size() ? size.evaluate(symbols) : 0;
      };
      shape.push_back(turns_ > 0 ? item_.shape[axis] : size_if_known(type.shape[axis + 1]));
    }
    return TensorView::dense(turns_ > 0 ? item_.type : type.element, shape, bytes_.data());
  }

 private:
  int64_t turns_ = 0;
  TensorView item_;
  std::vector<std::byte> bytes_;
};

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
  std::vector<Stack> stacks(results.size() - carried);
  for (; turn < control.inputs[kTurns].get({}).as_integer() && state[0].get({}).as_integer() != 0; ++turn) {
    control.call(0, arguments, allocate);
    std::ranges::copy(std::span(outputs).first(state.size()), state.begin());
    for (size_t i = 0; i < stacks.size(); ++i) stacks[i].push(outputs[state.size() + i]);
  }

  std::vector<TensorView> finals(state.begin() + 1, state.end());
  for (const Stack& stack : stacks) finals.push_back(stack.view(results[finals.size()], control.symbols));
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
