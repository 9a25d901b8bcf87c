#include "tilefuse/session.h"

#include <algorithm>

#include "api/running.h"
#include "support/error.h"

namespace tilefuse {
namespace {

using runtime::Trace;

std::span<const ir::TensorView> view_all(std::span<const Tensor> tensors,
                                         std::vector<ir::TensorView>& views) {
  views.resize(tensors.size());
  std::ranges::transform(tensors, views.begin(), api::view_of);
  return views;
}

std::vector<Trace> execute_traced(runtime::Team& team) {
  std::vector<Trace> traces(team.size());
  team.execute(traces);
  return traces;
}

size_t count_steps(const runtime::Plan& plan) {
  size_t count = 0;
  for (const runtime::Step& step : plan.steps) {
    count += step.is_view() ? 0 : 1;
    for (const runtime::Plan& body : step.bodies) count += count_steps(body);
  }
  return count;
}

std::string name_of_track(int track) {
  if (track >= Trace::kFirstThread) return fmt::format("thread {}", track - Trace::kFirstThread);
  return track == Trace::kComputeQueue ? "compute queue" : "communication queue";
}

}  // namespace

api::Runner::Runner(std::shared_ptr<const runtime::Shards> shards, runtime::QueueOptions options)
    : shards_(std::move(shards)),
      options_(std::move(options)),
      team_(shards_, find_device(shards_->front().target), options_) {}

void api::Runner::run(std::span<const Tensor> inputs, const ir::Allocate& allocate) {
  const runtime::Plan& plan = shards_->front();
  if (!plan.has_foreseeable_outputs())
    return team_.guard([&] { team_.run(view_all(inputs, inputs_), allocate); });
  team_.guard([&] {
    outputs_.clear();
    for (const ir::Extents& shape : team_.output_shapes(view_all(inputs, inputs_))) {
      const ElementType type = plan.signature.outputs[outputs_.size()].type.element;
      ir::byte_count(type, shape);
      outputs_.push_back(ir::TensorView::dense(type, shape, nullptr));
    }
    allocate(outputs_);
    team_.bind(inputs_, outputs_);
  });
  team_.execute();
}

std::vector<Tensor> api::Runner::run(std::span<const Tensor> inputs) {
  std::vector<Tensor> outputs;
  run(inputs, [&](std::span<ir::TensorView> views) {
    for (ir::TensorView& view : views)
      view.data =
          outputs.emplace_back(view.type, std::vector(view.shape.begin(), view.shape.end())).bytes().data();
  });
  return outputs;
}

std::vector<Tensor> api::Runner::allocate_outputs(std::span<const Tensor> inputs) {
  if (!shards_->front().has_foreseeable_outputs()) return run(inputs);
  return team_.guard([&] {
    std::vector<Tensor> outputs;
    for (const ir::Extents& shape : team_.output_shapes(view_all(inputs, inputs_))) {
      outputs.emplace_back(shards_->front().signature.outputs[outputs.size()].type.element,
                           std::vector(shape.begin(), shape.end()));
    }
    return outputs;
  });
}

size_t api::Runner::step_count() const {
  return count_steps(runtime::shard_of(*shards_, team_.first_rank()));
}

runtime::Team& api::Runner::bind(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  team_.guard([&] { team_.bind(view_all(inputs, inputs_), view_all(outputs, outputs_)); });
  return team_;
}

api::Launch api::Launch::of(const Plan& plan, const SessionOptions& options) {
  runtime::QueueOptions queue{options.threads};
  if (const std::optional<Communicator>& communicator = options.communicator) {
    queue.communicator = communicator->impl_;
    if (communicator->size() > 1 && (plan.ranks() > 1 || !options.allow_different_plans))
      queue.plan_checksum = plan.impl_->checksum();
  }
  return {{plan.impl_, &plan.impl_->shards}, queue};
}

Session::Session(const Plan& plan, const SessionOptions& options) {
  const auto [shards, queue] = api::Launch::of(plan, options);
  impl_ = std::make_shared<Impl>(shards, queue);
}

std::vector<Tensor> Session::run(std::span<const Tensor> inputs) { return impl_->run(inputs); }

void Session::run_allocating(std::span<const Tensor> inputs, const OutputAllocator& allocate) {
  if (!allocate) fail(ErrorKind::kInvalidArgument, "the allocator is empty");
  impl_->run(inputs, [&](std::span<ir::TensorView> views) {
    for (size_t position = 0; ir::TensorView& view : views) {
      void* memory = allocate(position++, view.shape);
      api::check_memory(view.type, view.shape, memory);
      view.data = static_cast<std::byte*>(memory);
    }
  });
}

std::vector<Tensor> Session::allocate_outputs(std::span<const Tensor> inputs) {
  return impl_->allocate_outputs(inputs);
}

void Session::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  impl_->bind(inputs, outputs).execute();
}

std::vector<double> Session::profile(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  const std::vector<Trace> traces = execute_traced(impl_->bind(inputs, outputs));
  std::vector<double> seconds(impl_->step_count());
  for (const Trace::Span& span : traces.front().spans()) {
    if (span.track == Trace::kComputeQueue && span.chunk == Trace::kWholeStep)
      seconds[span.step] += std::chrono::duration<double>(span.end - span.begin).count();
  }
  return seconds;
}

std::vector<TraceSpan> Session::trace(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  std::vector<TraceSpan> spans;
  int rank = impl_->team().first_rank();
  for (const Trace& trace : execute_traced(impl_->bind(inputs, outputs))) {
    for (const auto& [track, step, chunk, begin, end] : trace.spans()) {
      spans.push_back({rank, name_of_track(track), step,
                       chunk == Trace::kWholeStep ? std::nullopt : std::optional(chunk), begin, end});
    }
    ++rank;
  }
  return spans;
}

Capture Session::capture(std::span<const Tensor> inputs, std::span<const Tensor> outputs) const {
  const auto captured =
      std::make_shared<Capture::Impl>(impl_->sibling(), std::vector(inputs.begin(), inputs.end()),
                                      std::vector(outputs.begin(), outputs.end()));
  captured->runner.bind(inputs, outputs);
  return Capture(captured);
}

void Capture::replay() const { impl_->runner.team().execute(); }

}  // namespace tilefuse
