#include "backend/cuda/queue.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "backend/cuda/segment.h"

namespace tilefuse::cuda {
namespace {

Step* as_step(const std::unique_ptr<runtime::Kernel>& kernel) { return dynamic_cast<Step*>(kernel.get()); }

class Queue final : public runtime::Queue {
 public:
  Queue(const Gpu& gpu, const runtime::Device& host, const runtime::QueueOptions& options)
      : context_(gpu, options), host_(host.make_queue(options)) {}

  std::unique_ptr<runtime::Kernel> load(const runtime::Plan& plan, const runtime::Step& step) override {
    return step.is_on_device ? make_step(context_, plan, step) : host_->load(plan, step);
  }

  void prepare(Kernels kernels) override {
    const Gpu::Scope scope(context_.gpu);
    Stage& stage = stage_of(kernels);
    if (const int64_t bytes = encode(stage, false); bytes > context_.workspace_bytes) {
      // The steps of other stages keep the old one.
      context_.workspace = context_.gpu.allocate(bytes);
      context_.workspace_bytes = bytes;
      encode(stage, true);
    }
    for (const Part& part : stage.parts) {
      if (!part.segment) host_->prepare(part.kernels);
    }
    describe_collectives(stage);
  }

  void run(Kernels kernels, runtime::Trace* trace, size_t first_step) override {
    const Gpu::Scope scope(context_.gpu);
    Stage& stage = stage_of(kernels);
    try {
      if (!stage.collectives.empty() && context_.group.rendezvous(stage.collectives, stage.place)) {
        forget_graphs();
        context_.group.connect();
      }
      for (Part& part : stage.parts) {
        part.segment ? part.segment->run(trace, first_step) : host_->run(part.kernels, trace, first_step);
        first_step += part.kernels.size();
      }
    } catch (...) {
      recover();
      throw;
    }
  }

  Memory allocate(int64_t bytes) override {
    const Gpu::Scope scope(context_.gpu);
    return context_.gpu.allocate(bytes);
  }

 private:
  // Consecutive kernels on one side.
  struct Part {
    Kernels kernels;
    std::optional<Segment> segment;  // Unless they are the host's.
  };

  struct Stage {
    std::vector<Part> parts;
    std::string collectives;  // For the ranks to compare, if there are any.
    std::string place;
  };

  Stage& stage_of(Kernels kernels) {
    const auto [entry, is_new] = stages_.try_emplace(kernels.data());
    if (!is_new) return entry->second;
    const auto on_one_side = [](const auto& a, const auto& b) { return !as_step(a) == !as_step(b); };
    for (const Kernels run : kernels | std::views::chunk_by(on_one_side)) {
      Part& part = entry->second.parts.emplace_back(run);
      if (as_step(run.front()))
        part.segment.emplace(context_, run | std::views::transform(as_step) | std::ranges::to<std::vector>());
    }
    return entry->second;
  }

  static int64_t encode(Stage& stage, bool all) {
    int64_t workspace_bytes = 0;
    for (Part& part : stage.parts) {
      if (part.segment) workspace_bytes = std::max(workspace_bytes, part.segment->encode(all));
    }
    return workspace_bytes;
  }

  // NCCL would hang or mix up data where ranks disagree, so they compare all their collectives before a run.
  static void describe_collectives(Stage& stage) {
    const Step* first = nullptr;
    std::string all;
    for (const Part& part : stage.parts) {
      if (!part.segment) continue;
      for (const Step* step : part.segment->steps()) {
        all += step->commands().collective;
        if (!first && !all.empty()) first = step;
      }
    }
    if (!first) return;
    stage.collectives =
        fmt::format("at the collectives {:08x}, from {}",
                    static_cast<uint32_t>(std::hash<std::string>()(all)), first->commands().collective);
    stage.place = ir::describe(first->nodes());
  }

  void forget_graphs() {
    for (Stage& stage : stages_ | std::views::values) {
      for (Part& part : stage.parts) {
        if (part.segment) part.segment->forget_graph();
      }
    }
  }

  // Leaves nothing under way that could touch the tensors, or wait for another rank.
  void recover() noexcept {
    try {
      forget_graphs();
      context_.group.disconnect();
      context_.communication.finish();
      context_.compute.finish();
      context_.faults.clear();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it echoes the failure that is being reported.
    }
  }

  Context context_;
  std::unique_ptr<runtime::Queue> host_;
  std::map<const void*, Stage> stages_;  // By their kernels. Their graphs go before the context's NCCL does.
};

}  // namespace

std::unique_ptr<runtime::Queue> make_queue(const runtime::Device& host,
                                           const runtime::QueueOptions& options) {
  const Gpu gpu = Gpu::for_rank(options.communicator->world().rank);
  const Gpu::Scope scope(gpu);
  return std::make_unique<Queue>(gpu, host, options);
}

}  // namespace tilefuse::cuda
