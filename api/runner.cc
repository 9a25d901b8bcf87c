#include <algorithm>
#include <tuple>

#include "api/running.h"
#include "ir/paged_inputs.h"
#include "support/error.h"

namespace tilefuse::api {
namespace {

std::span<ir::TensorView> view_all(std::span<const Tensor> tensors, std::vector<ir::TensorView>& views) {
  views.resize(tensors.size());
  std::ranges::transform(tensors, views.begin(), view_of);
  return views;
}

ir::Allocate allocate_into(std::vector<Tensor>& outputs) {
  return [&outputs](std::span<ir::TensorView> views) {
    for (ir::TensorView& view : views)
      view.data =
          outputs.emplace_back(view.type, std::vector(view.shape.begin(), view.shape.end())).bytes().data();
  };
}

size_t count_steps(const runtime::Plan& plan) {
  size_t count = 0;
  for (const runtime::Step& step : plan.steps) {
    count += step.is_view() ? 0 : 1;
    for (const runtime::Plan& body : step.bodies) count += count_steps(body);
  }
  return count;
}

bool has_random_steps(const runtime::Plan& plan) {
  return std::ranges::any_of(plan.steps, [](const runtime::Step& step) {
    return step.op.as<ir::Random>() || std::ranges::any_of(step.bodies, has_random_steps);
  });
}

}  // namespace

Runner::State::State(const Launch& launch)
    : signature(launch.shards->front().signature),
      ranks(launch.shards, find_device(launch.shards->front().target), launch.queue),
      copies(*launch.shards, find_device(launch.shards->front().target), ranks.first_rank()) {}

std::span<const ir::TensorView> Runner::State::take_inputs(std::span<const Tensor> tensors) {
  const size_t count = ir::paged::callers_inputs(signature).size();
  view_all(tensors, inputs);
  if (count < signature.inputs.size()) {
    if (tensors.size() != count)
      fail(ErrorKind::kInvalidArgument, "the model takes {} inputs, but is given {}", count, tensors.size());
    for (const size_t input : ir::paged::kWindowDefaults) inputs.push_back(view_of(tensors[input]));
  }
  copies.redirect_inputs(inputs);
  return inputs;
}

void Runner::State::bind(std::span<const Tensor> input_tensors, std::span<const Tensor> output_tensors) {
  ranks.guard([&] {
    copies.redirect_outputs(view_all(output_tensors, outputs));
    ranks.bind(take_inputs(input_tensors), outputs);
  });
}

void Runner::State::execute(std::span<runtime::Trace> traces) {
  ranks.guard([&] { copies.fetch(); });
  ranks.execute(traces);
  copies.deliver();
}

void Runner::State::run(const ir::Allocate& allocate) {
  copies.fetch();
  ranks.run(inputs, [&](std::span<ir::TensorView> views) {
    allocate(views);
    copies.redirect_outputs(views);
  });
  copies.deliver();
}

Runner::Runner(Launch launch, std::shared_ptr<runtime::RandomSeries> series,
               std::optional<ir::RandomState>* held_draw)
    : launch_(std::move(launch)),
      // Ranks with different plans cannot tell whether the others draw at all.
      draws_(std::move(series),
             launch_.queue.plan_checksum != 0 ? launch_.queue.communicator.get() : nullptr),
      held_draw_(held_draw),
      has_random_steps_(std::ranges::any_of(*launch_.shards, has_random_steps)),
      state_(std::make_unique<State>(launch_)) {}

Runner::~Runner() {
  if (mutex_.is_abandoned()) std::ignore = state_.release();  // It may be in no state to be destroyed.
}

std::unique_lock<ForkSafeMutex> Runner::take_turn() {
  std::unique_lock lock(mutex_);
  state_->ranks.check_process();
  if (mutex_.is_abandoned()) {
    auto rebuilt = std::make_unique<State>(launch_);
    if (captured_) rebuilt->bind(captured_->inputs, captured_->outputs);
    std::ignore = std::exchange(state_, std::move(rebuilt)).release();
    mutex_.mark_repaired();
  }
  return lock;
}

void Runner::advance_draws() {
  runtime::LocalRanks& ranks = state_->ranks;
  if (!has_random_steps_) return;
  ranks.guard([&] {
    const ir::RandomState draw = held_draw_ && *held_draw_ ? **held_draw_ : draws_.next();
    if (held_draw_) *held_draw_ = draw;
    ranks.set_random_state(draw);
  });
}

size_t Runner::step_count() const { return count_steps(runtime::shard_of(*launch_.shards, first_rank())); }

std::vector<Tensor> Runner::run(std::span<const Tensor> inputs) {
  std::vector<Tensor> outputs;
  run(inputs, allocate_into(outputs));
  return outputs;
}

void Runner::run(std::span<const Tensor> inputs, const ir::Allocate& allocate) {
  const auto turn = take_turn();
  auto& [signature, ranks, copies, input_views, output_views] = *state_;
  const runtime::Plan& plan = launch_.shards->front();
  if (!plan.has_foreseeable_outputs()) {
    return ranks.guard([&] {
      ranks.check_inputs(state_->take_inputs(inputs));
      advance_draws();
      state_->run(allocate);
    });
  }
  ranks.guard([&] {
    output_views.clear();
    for (const ir::Extents& shape : ranks.output_shapes(state_->take_inputs(inputs))) {
      const ElementType type = signature.outputs[output_views.size()].type.element;
      ir::byte_count(type, shape);
      output_views.push_back(ir::TensorView::dense(type, shape, nullptr));
    }
    allocate(output_views);
    copies.redirect_outputs(output_views);
    ranks.bind(input_views, output_views);
  });
  advance_draws();
  state_->execute();
}

void Runner::run(std::span<const Tensor> inputs, const OutputAllocator& allocate) {
  if (!allocate) fail(ErrorKind::kInvalidArgument, "the allocator is empty");
  run(inputs, [&](std::span<ir::TensorView> views) {
    for (size_t position = 0; ir::TensorView& view : views) {
      void* memory = allocate(position++, view.shape);
      check_memory(view.type, view.shape, memory);
      view.data = static_cast<std::byte*>(memory);
    }
  });
}

void Runner::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  const auto turn = take_turn();
  state_->bind(inputs, outputs);
  advance_draws();
  state_->execute();
}

std::vector<runtime::Trace> Runner::run_traced(std::span<const Tensor> inputs,
                                               std::span<const Tensor> outputs) {
  const auto turn = take_turn();
  state_->bind(inputs, outputs);
  advance_draws();
  std::vector<runtime::Trace> traces(state_->ranks.size());
  state_->execute(traces);
  return traces;
}

std::vector<Tensor> Runner::allocate_outputs(std::span<const Tensor> inputs) {
  const auto turn = take_turn();
  runtime::LocalRanks& ranks = state_->ranks;
  const runtime::Plan& plan = launch_.shards->front();
  std::vector<Tensor> outputs;
  ranks.guard([&] {
    const std::span<const ir::TensorView> views = state_->take_inputs(inputs);
    if (!plan.has_foreseeable_outputs()) {
      // The shapes may depend on the draws, so these must be the next run's.
      if (has_random_steps_) ranks.set_random_state(draws_.peek());
      return state_->run(allocate_into(outputs));
    }
    for (const ir::Extents& shape : ranks.output_shapes(views)) {
      outputs.emplace_back(plan.signature.outputs[outputs.size()].type.element,
                           std::vector(shape.begin(), shape.end()));
    }
  });
  return outputs;
}

Dims Runner::sizes() {
  const auto turn = take_turn();
  return state_->ranks.sizes();
}

void Runner::capture(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  captured_ = {{inputs.begin(), inputs.end()}, {outputs.begin(), outputs.end()}};
  state_->bind(inputs, outputs);
}

void Runner::replay() {
  const auto turn = take_turn();
  advance_draws();
  state_->execute();
}

void Runner::abort(std::string_view cause) {
  const std::scoped_lock lock(mutex_);
  state_->ranks.abort(cause);
}

}  // namespace tilefuse::api
