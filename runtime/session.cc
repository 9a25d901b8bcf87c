#include "runtime/session.h"

#include <algorithm>
#include <ranges>

#include "runtime/trace.h"
#include "support/error.h"
#include "support/overlap.h"
#include "support/text.h"

namespace tilefuse::runtime {
namespace {

std::span<const std::byte> memory_of(const ir::TensorView& dense) {
  return {dense.data, static_cast<size_t>(ir::bytes_of(dense.type, dense.count()))};
}

// A loop's turns take two sets of memory in turn. With a session for each, neither has to bind its kernels
// again. That matters only to a short body, such as an LSTM's cell.
bool has_twin_body(const Step& step) {
  constexpr size_t kMostSteps = 48;
  return step.op.as<ir::Loop>() && step.bodies.front().steps.size() <= kMostSteps &&
         step.bodies.front().stages.size() == 1;
}

}  // namespace

Session::Session(std::shared_ptr<const Plan> plan, const Device& device, const QueueOptions& options)
    : Session(std::move(plan), device.make_queue(options), size_t{0}) {}

Session::Session(std::shared_ptr<const Plan> plan, std::shared_ptr<Queue> queue, size_t& step_number)
    : plan_(std::move(plan)),
      queue_(std::move(queue)),
      symbols_(plan_->signature.symbols.size()),
      output_shapes_(plan_->outputs.size()),
      outputs_(plan_->outputs.size()),
      caller_addresses_(plan_->signature.inputs.size() + plan_->outputs.size()),
      slot_addresses_(plan_->slots.size()),
      bound_symbols_(symbols_.size()),
      updated_inputs_(plan_->updated_inputs()) {
  replaced_inputs_ = plan_->replaced_inputs();
  regions_.reserve(caller_addresses_.size());
  const auto is_callers = [&](ValueId id) {
    const Buffer::Kind kind = plan_->values[id].buffer.kind;
    return kind == Buffer::Kind::kInput || kind == Buffer::Kind::kOutput;
  };
  stages_.emplace_back().first_number = step_number;
  for (const Step& step : plan_->steps) {
    if (step.is_view()) continue;
    ++step_number;
    Binding binding{
        &step, std::vector<ir::TensorView>(step.inputs.size()),
        std::vector<ir::TensorView>(step.outputs.size()),
        std::ranges::any_of(step.inputs, is_callers) || std::ranges::any_of(step.outputs, is_callers)};
    if (step.op.as<ir::Random>()) binding.inputs.push_back(random_state_->as_operand());
    if (!ir::is_control(step.op)) {
      stages_.back().kernels.push_back(queue_->load(*plan_, step));
      stages_.back().bindings.push_back(std::move(binding));
      continue;
    }
    LoadedStage& stage = stages_.emplace_back(std::move(binding));
    stage.control_number = step_number - 1;
    for (const Plan& body : step.bodies) stage.bodies.push_back(Session({plan_, &body}, queue_, step_number));
    if (has_twin_body(step))
      stage.bodies.push_back(Session({plan_, &step.bodies.front()}, queue_, stage.control_number + 1));
    stage.first_number = step_number;
  }
}

std::span<const ir::Extents> Session::output_shapes(std::span<const ir::TensorView> inputs) {
  bind_symbols(inputs);
  for (size_t i = 0; i < output_shapes_.size(); ++i) {
    output_shapes_[i] = ir::evaluate(plan_->signature.outputs[i].type.shape, symbols_);
  }
  return output_shapes_;
}

void Session::bind(std::span<const ir::TensorView> inputs, std::span<const ir::TensorView> outputs) {
  if (stages_.size() == 1)
    return begin(inputs,
                 [this, &outputs](std::span<ir::TensorView> wanted) { take_outputs(outputs, wanted); });
  bind_symbols(inputs);
  given_inputs_.assign(inputs.begin(), inputs.end());
  given_outputs_.assign(outputs.begin(), outputs.end());
}

void Session::execute(Trace* trace) {
  if (stages_.size() == 1) return queue_->run(stages_.front().kernels, trace, 0);
  run(
      given_inputs_, [this](std::span<ir::TensorView> wanted) { take_outputs(given_outputs_, wanted); },
      trace);
}

void Session::run(std::span<const ir::TensorView> inputs, const ir::Allocate& allocate, Trace* trace) {
  for (size_t index = 0; index < stages_.size(); ++index) {
    index == 0 ? begin(inputs, allocate) : run_control(index, inputs, allocate, trace);
    const LoadedStage& stage = stages_[index];
    if (!stage.kernels.empty()) queue_->run(stage.kernels, trace, stage.first_number);
  }
}

std::map<std::string, int64_t> Session::sizes() const {
  std::map<std::string, int64_t> sizes =
      running_body_ ? running_body_->sizes() : std::map<std::string, int64_t>();
  for (const auto [name, value] : std::views::zip(plan_->signature.symbols, symbols_)) {
    if (value >= 0) sizes.emplace(name, value);
  }
  return sizes;
}

void Session::bind_symbols(std::span<const ir::TensorView> inputs) {
  running_body_ = nullptr;
  plan_->signature.bind(inputs, symbols_);
}

void Session::begin(std::span<const ir::TensorView> inputs, const ir::Allocate& allocate) {
  bind_symbols(inputs);
  note_addresses(inputs, 0);
  settle(0, inputs, allocate);
}

void Session::run_control(size_t stage, std::span<const ir::TensorView> inputs, const ir::Allocate& allocate,
                          Trace* trace) {
  Binding& control = stages_[stage].control.value();
  const Step& step = *control.step;
  const size_t bound = plan_->stages[stage - 1].symbol_count;
  // The step's own time is what lies between its bodies' runs.
  Trace::Clock::time_point resumed = trace ? Trace::Clock::now() : Trace::Clock::time_point();
  const auto note_own_time = [&] {
    if (trace)
      trace->add({Trace::kComputeQueue, stages_[stage].control_number, Trace::kWholeStep, resumed,
                  Trace::Clock::now()});
  };
  int64_t turn = 0;
  const auto call = [&](size_t body, std::span<const ir::TensorView> arguments, const ir::Allocate& results) {
    note_own_time();
    std::vector<Session>& bodies = stages_[stage].bodies;
    Session& session = bodies[bodies.size() > step.bodies.size() ? turn % 2 : body];
    session.set_random_state(random_state_->for_body(step.op, turn++));
    running_body_ = &session;
    session.run(arguments, results, trace);
    running_body_ = nullptr;
    if (trace) resumed = Trace::Clock::now();
  };
  bool is_settling = false;  // What fails then is another node, which is named already.
  const auto allocate_results = [&](std::span<ir::TensorView> results) {
    is_settling = true;
    plan_->signature.bind_results(plan_->types_of(step.outputs), results, symbols_, bound);
    settle(stage, inputs, allocate);
    bind_operands(step.outputs, results);
    is_settling = false;
  };
  bind_operands(step.inputs, control.inputs);
  try {
    ir::run_control(step.op, {control.inputs, std::span(symbols_).first(bound), std::cref(call),
                              std::cref(allocate_results)});
  } catch (const Error& error) {
    if (is_settling) throw;
    fail(error.kind(), "{}: {}", ir::describe(step.nodes), error.what());
  }
  note_own_time();
}

void Session::settle(size_t stage, std::span<const ir::TensorView> inputs, const ir::Allocate& allocate) {
  const bool is_last = stage + 1 == stages_.size();
  for (size_t symbol = 0; symbol < plan_->stages[stage].symbol_count; ++symbol)
    has_new_shapes_ |= std::exchange(bound_symbols_[symbol], symbols_[symbol]) != symbols_[symbol];
  if (is_last) {
    for (size_t i = 0; has_new_shapes_ && i < outputs_.size(); ++i) {
      const ir::Type& type = plan_->signature.outputs[i].type;
      const ir::Extents shape = ir::evaluate(type.shape, symbols_);
      ir::byte_count(type.element, shape);
      outputs_[i] = ir::TensorView::dense(type.element, shape, nullptr);
    }
    allocate(outputs_);
    note_addresses(outputs_, inputs.size());
  }
  if (!has_new_shapes_ && !has_new_addresses_) return;

  if (is_last) check_overlaps(inputs);
  if (has_new_shapes_) lay_out_arena(stage);
  LoadedStage& loaded = stages_[stage];
  for (auto [binding, kernel] : std::views::zip(loaded.bindings, loaded.kernels)) {
    if (!has_new_shapes_ && !binding.touches_caller_memory) continue;
    bind_operands(binding.step->inputs, binding.inputs);
    bind_operands(binding.step->outputs, binding.outputs);
    kernel->bind({binding.inputs, binding.outputs, bound_symbols_});
  }
  queue_->prepare(loaded.kernels);
  if (is_last) has_new_shapes_ = has_new_addresses_ = false;
}

void Session::take_outputs(std::span<const ir::TensorView> given, std::span<ir::TensorView> wanted) const {
  if (given.size() != wanted.size())
    fail(ErrorKind::kInvalidArgument, "the model gives {} outputs, but has room for {}", wanted.size(),
         given.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (given[i].type != wanted[i].type || given[i].shape != wanted[i].shape) {
      fail(ErrorKind::kInvalidArgument, "output {} is {}{}, but its buffer is {}{}",
           quote(plan_->signature.outputs[i].name), wanted[i].type, format_list(wanted[i].shape),
           given[i].type, format_list(given[i].shape));
    }
    wanted[i].data = given[i].data;
  }
}

void Session::check_overlaps(std::span<const ir::TensorView> inputs) {
  regions_.clear();
  for (const ir::TensorView& input : inputs) regions_.push_back({memory_of(input), regions_.size(), false});
  writes_inputs_ = !updated_inputs_.empty();
  for (const size_t updated : updated_inputs_) regions_[updated].is_written = true;
  for (const auto [output, replaced] : std::views::zip(outputs_, replaced_inputs_)) {
    regions_.push_back({memory_of(output), regions_.size(), true});
    if (!replaced || inputs[*replaced].data != output.data || output.count() == 0) continue;
    writes_inputs_ = true;
    regions_[*replaced].bytes = {};  // The output stands for both.
  }
  const std::optional<std::pair<size_t, size_t>> clash = find_clash(regions_);
  if (!clash) return;
  const auto [first, second] = std::minmax(clash->first, clash->second);
  const ir::Signature& signature = plan_->signature;
  if (second >= inputs.size()) {
    fail(ErrorKind::kInvalidArgument, "the buffer of output {} overlaps an input or another output",
         quote(signature.outputs[second - inputs.size()].name));
  }
  fail(ErrorKind::kInvalidArgument, "input {} is written in place, but overlaps input {}",
       quote(signature.inputs[clash->first].name), quote(signature.inputs[clash->second].name));
}

void Session::note_addresses(std::span<const ir::TensorView> tensors, size_t first) {
  for (const ir::TensorView& tensor : tensors)
    has_new_addresses_ |= std::exchange(caller_addresses_[first++], tensor.data) != tensor.data;
}

void Session::lay_out_arena(size_t stage) {
  const Stage& begin = plan_->stages[stage];
  const Stage end = plan_->after(stage);
  // Once every value is within the limit on bytes, no stride or offset can overflow.
  for (const Step& step : std::span(plan_->steps).first(end.first_step).subspan(begin.first_step)) {
    with_context([&] { return ir::describe(step.nodes); },
                 [&] {
                   for (const ValueId id : step.outputs) {
                     const ir::Type& type = plan_->values[id].type;
                     ir::byte_count(type.element, ir::evaluate(type.shape, symbols_));
                   }
                 });
  }
  const auto lay_out = [&](bool is_on_device, GrowingBuffer& arena, const auto& allocate) {
    auto slots = std::views::iota(begin.first_slot, end.first_slot) | std::views::filter([&](size_t slot) {
                   return plan_->slots[slot].is_on_device == is_on_device;
                 });
    if (slots.empty()) return;
    int64_t total = 0;
    for (const size_t slot : slots)
      total = std::min(total + plan_->slot_bytes(slot, symbols_), 2 * ir::kMaxTensorBytes);
    std::byte* address = arena.reserve(total, allocate);
    for (const size_t slot : slots)
      slot_addresses_[slot] = std::exchange(address, address + plan_->slot_bytes(slot, symbols_));
  };
  lay_out(false, stages_[stage].arena, allocate_bytes);
  lay_out(true, stages_[stage].device_arena, [this](int64_t bytes) { return queue_->allocate(bytes); });
}

void Session::bind_operands(const std::vector<ValueId>& ids, std::span<ir::TensorView> views) const {
  for (const auto [id, view] : std::views::zip(ids, views)) {
    const Value& value = plan_->values[id];
    const size_t index = value.buffer.index;
    const std::byte* address = nullptr;
    switch (value.buffer.kind) {
      case Buffer::Kind::kInput: address = caller_addresses_[index]; break;
      case Buffer::Kind::kOutput: address = caller_addresses_[plan_->signature.inputs.size() + index]; break;
      case Buffer::Kind::kWeight: address = plan_->weights[index].data.bytes.data(); break;
      case Buffer::Kind::kSlot: address = slot_addresses_[index]; break;
    }
    view = value.layout.bind(value.type, symbols_, address);
  }
}

}  // namespace tilefuse::runtime
