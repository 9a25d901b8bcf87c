#include "backend/cpu/queue.h"

#include "backend/cpu/collectives/steps.h"
#include "backend/cpu/kernels/kernels.h"
#include "ir/ops/collective.h"

namespace tilefuse::cpu {
namespace {

class LocalStep final : public LoadedStep {
 public:
  explicit LocalStep(const KernelContext& context) : kernel_(make_kernel(context)) {}

  void bind(const ir::Evaluation& tensors) override { kernel_->bind(tensors); }
  void prepare(TileRunner& workers, std::byte* /*staging*/) override { workers.reserve(kernel_->work()); }
  void run(TileRunner& workers, const runtime::Tracer& tracer) override { workers.run(*kernel_, tracer); }

 private:
  KernelPointer kernel_;
};

LoadedStep& as_step(const std::unique_ptr<runtime::Kernel>& kernel) {
  return static_cast<LoadedStep&>(*kernel);
}

class Queue final : public runtime::Queue {
 public:
  Queue(const InstructionSet& simd, const runtime::QueueOptions& options)
      : simd_(simd),
        group_(options.communicator, options.plan_checksum, simd),
        workers_(options.threads > 0 ? options.threads
                                     : std::max(1, available_threads() / group_.world().core_sharers)) {}

  std::unique_ptr<runtime::Kernel> load(const runtime::Plan& plan, const runtime::Step& step) override {
    const KernelContext context{plan, step, simd_, workers_.count()};
    if (!ir::is_collective(step.op)) return std::make_unique<LocalStep>(context);
    return (step.op.as<ir::AllGather>() ? make_all_gather : make_all_reduce)(context, group_);
  }

  void prepare(Kernels kernels) override {
    int64_t bytes = 0;
    for (const auto& kernel : kernels) bytes = std::max(bytes, as_step(kernel).staging_bytes());
    std::byte* staging = staging_.reserve(bytes);
    for (const auto& kernel : kernels) as_step(kernel).prepare(workers_, staging);
  }

  void run(Kernels kernels, runtime::Trace* trace, size_t first_step) override {
    const auto run_all = [&] {
      for (size_t index = 0; index < kernels.size(); ++index) {
        const runtime::Tracer tracer{trace, first_step + index};
        tracer.record(runtime::Trace::kComputeQueue, [&] { as_step(kernels[index]).run(workers_, tracer); });
      }
    };
    workers_.enter(std::cref(run_all));
  }

 private:
  const InstructionSet& simd_;
  ProcessGroup group_;
  TileRunner workers_;
  GrowingBuffer staging_;
};

}  // namespace

std::unique_ptr<runtime::Queue> make_queue(const InstructionSet& simd, const runtime::QueueOptions& options) {
  return std::make_unique<Queue>(simd, options);
}

}  // namespace tilefuse::cpu
