#include "runtime/session.h"

#include <algorithm>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse::runtime {
namespace {

bool overlap(const ir::TensorView& a, const ir::TensorView& b) {
  const auto begin = [](const ir::TensorView& view) { return reinterpret_cast<uintptr_t>(view.data); };
  const auto end = [&](const ir::TensorView& view) {
    return begin(view) + ir::bytes_of(view.type, view.count());
  };
  return std::max(begin(a), begin(b)) < std::min(end(a), end(b));
}

}  // namespace

Session::Session(std::shared_ptr<const Plan> plan, const Device& device, const QueueOptions& options)
    : plan_(std::move(plan)),
      queue_(device.make_queue(options)),
      symbols_(plan_->signature.symbols.size()),
      output_shapes_(plan_->outputs.size()),
      caller_addresses_(plan_->signature.inputs.size() + plan_->outputs.size()),
      slot_offsets_(plan_->slots.size()),
      bound_symbols_(symbols_.size()),
      updates_inputs_(!plan_->updated_inputs().empty()) {
  for (size_t output = 0; output < plan_->outputs.size(); ++output)
    replaced_inputs_.push_back(plan_->input_replaced_by(output));
  const auto is_callers = [&](ValueId id) {
    const Buffer::Kind kind = plan_->values[id].buffer.kind;
    return kind == Buffer::Kind::kInput || kind == Buffer::Kind::kOutput;
  };
  for (const Step& step : plan_->steps) {
    if (step.is_view()) continue;
    kernels_.push_back(queue_->load(*plan_, step));
    bindings_.push_back(
        {&step, std::vector<ir::TensorView>(step.inputs.size()),
         std::vector<ir::TensorView>(step.outputs.size()),
         std::ranges::any_of(step.inputs, is_callers) || std::ranges::any_of(step.outputs, is_callers)});
  }
}

std::span<const ir::Extents> Session::output_shapes(std::span<const ir::TensorView> inputs) {
  plan_->signature.bind(inputs, symbols_);
  for (size_t i = 0; i < output_shapes_.size(); ++i) {
    output_shapes_[i] = ir::evaluate(plan_->signature.outputs[i].type.shape, symbols_);
  }
  return output_shapes_;
}

void Session::bind(std::span<const ir::TensorView> inputs, std::span<const ir::TensorView> outputs) {
  output_shapes(inputs);
  check_outputs(outputs);

  // Cleared for the time being, so that a failure leaves nothing half bound.
  const bool same_shapes = std::exchange(is_bound_, false) && symbols_ == bound_symbols_;
  if (note_addresses(inputs, outputs) || !same_shapes) {
    check_overlaps(inputs, outputs);
    bound_symbols_ = symbols_;
    if (!same_shapes) lay_out_arena();
    bind_kernels(!same_shapes);
    queue_->prepare(kernels_);
  }
  is_bound_ = true;
}

void Session::check_outputs(std::span<const ir::TensorView> outputs) const {
  const std::vector<ir::Port>& ports = plan_->signature.outputs;
  if (outputs.size() != ports.size()) {
    fail(ErrorKind::kInvalidArgument, "the model gives {} outputs, but has room for {}", ports.size(),
         outputs.size());
  }
  for (size_t i = 0; i < ports.size(); ++i) {
    if (outputs[i].type != ports[i].type.element || outputs[i].shape != output_shapes_[i]) {
      fail(ErrorKind::kInvalidArgument, "output {} is {}{}, but its buffer is {}{}", quote(ports[i].name),
           ports[i].type.element, format_list(output_shapes_[i]), outputs[i].type,
           format_list(outputs[i].shape));
    }
  }
}

void Session::check_overlaps(std::span<const ir::TensorView> inputs,
                             std::span<const ir::TensorView> outputs) {
  writes_inputs_ = updates_inputs_;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto overlaps = [&](const ir::TensorView& other) { return overlap(outputs[i], other); };
    const std::optional<size_t> replaced = replaced_inputs_[i];
    const bool is_in_place =
        replaced && inputs[*replaced].data == outputs[i].data && overlaps(inputs[*replaced]);
    writes_inputs_ |= is_in_place;
    if (std::ranges::count_if(inputs, overlaps) > (is_in_place ? 1 : 0) ||
        std::ranges::any_of(outputs.first(i), overlaps)) {
      fail(ErrorKind::kInvalidArgument, "the buffer of output {} overlaps an input or another output",
           quote(plan_->signature.outputs[i].name));
    }
  }
}

bool Session::note_addresses(std::span<const ir::TensorView> inputs,
                             std::span<const ir::TensorView> outputs) {
  bool moved = false;
  auto address = caller_addresses_.begin();
  for (const auto tensors : {inputs, outputs}) {
    for (const ir::TensorView& tensor : tensors)
      moved |= std::exchange(*address++, tensor.data) != tensor.data;
  }
  return moved;
}

void Session::lay_out_arena() {
  // Once every value is within the limit on bytes, no stride or offset can overflow.
  for (const Step& step : plan_->steps) {
    with_context([&] { return ir::describe(step.nodes); },
                 [&] {
                   for (const ValueId id : step.outputs) {
                     const ir::Type& type = plan_->values[id].type;
                     ir::byte_count(type.element, ir::evaluate(type.shape, symbols_));
                   }
                 });
  }
  int64_t total = 0;
  for (size_t slot = 0; slot < slot_offsets_.size(); ++slot) {
    slot_offsets_[slot] = total;
    total = std::min(total + plan_->slot_bytes(slot, symbols_), 2 * ir::kMaxTensorBytes);
  }
  arena_address_ = arena_.reserve(total);
}

ir::TensorView Session::view_of(ValueId id) const {
  const Value& value = plan_->values[id];
  const size_t index = value.buffer.index;
  const std::byte* address = nullptr;
  switch (value.buffer.kind) {
    case Buffer::Kind::kInput: address = caller_addresses_[index]; break;
    case Buffer::Kind::kOutput: address = caller_addresses_[plan_->signature.inputs.size() + index]; break;
    case Buffer::Kind::kWeight: address = plan_->weights[index].data.bytes.data(); break;
    case Buffer::Kind::kSlot: address = arena_address_ + slot_offsets_[index]; break;
  }
  return value.layout.bind(value.type, symbols_, address);
}

void Session::bind_kernels(bool all) {
  const auto view = [&](ValueId id) { return view_of(id); };
  for (size_t i = 0; i < bindings_.size(); ++i) {
    Binding& binding = bindings_[i];
    if (!all && !binding.touches_caller_memory) continue;
    std::ranges::transform(binding.step->inputs, binding.inputs.begin(), view);
    std::ranges::transform(binding.step->outputs, binding.outputs.begin(), view);
    kernels_[i]->bind({binding.inputs, binding.outputs, bound_symbols_});
  }
}

}  // namespace tilefuse::runtime
