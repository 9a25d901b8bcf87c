#include "backend/cpu/queue.h"

#include <ranges>

#include "backend/cpu/collectives/steps.h"
#include "backend/cpu/image/image_kernel.h"
#include "backend/cpu/kernels/kernels.h"
#include "ir/ops/collective.h"

namespace tilefuse::cpu {
namespace {

class LocalStep final : public LoadedStep {
 public:
  explicit LocalStep(const KernelContext& context)
      : kernel_(make_kernel(context)), image_kernel_(dynamic_cast<ImageKernel*>(kernel_.get())) {}

  ImageKernel* image_kernel() const { return image_kernel_; }

  const TiledKernel* first_kernel() const override { return kernel_.get(); }

  void bind(const ir::Evaluation& tensors) override { kernel_->bind(tensors); }
  void prepare(TileRunner& workers, std::byte* /*staging*/) override { workers.reserve(kernel_->work()); }
  void run(TileRunner& workers, const runtime::Tracer& tracer) override {
    if (!image_kernel_ || !image_kernel_->is_inlined()) workers.run(*kernel_, tracer);
  }

 private:
  KernelPointer kernel_;
  ImageKernel* image_kernel_;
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
    const Inlinable before = std::exchange(inlinable_, {});
    if (ir::is_collective(step.op))
      return (step.op.as<ir::AllGather>() ? make_all_gather : make_all_reduce)(context, group_);
    auto loaded = std::make_unique<LocalStep>(context);
    if (ImageKernel* kernel = loaded->image_kernel()) {
      if (before.plan == &plan) kernel->follow(*before.kernel);
      if (step.tuning.is_inlinable) inlinable_ = {&plan, kernel};
    }
    return loaded;
  }

  void prepare(Kernels kernels) override {
    int64_t bytes = 0;
    for (const auto& kernel : kernels) bytes = std::max(bytes, as_step(kernel).staging_bytes());
    std::byte* staging = staging_.reserve(bytes);
    for (const auto& kernel : kernels) as_step(kernel).prepare(workers_, staging);
    const TiledKernel* upcoming = nullptr;
    for (const auto& kernel : std::views::reverse(kernels)) {
      as_step(kernel).upcoming = upcoming;
      const TiledKernel* own = as_step(kernel).first_kernel();
      if (own && own->work().phase_of_weights) upcoming = own;
    }
  }

  void run(Kernels kernels, runtime::Trace* trace, size_t first_step) override {
    const auto run_all = [&] {
      for (size_t index = 0; index < kernels.size(); ++index) {
        const runtime::Tracer tracer{trace, first_step + index};
        LoadedStep& step = as_step(kernels[index]);
        workers_.expect(step.upcoming);
        tracer.record(runtime::Trace::kComputeQueue, [&] { step.run(workers_, tracer); });
      }
    };
    workers_.enter(std::cref(run_all));
  }

 private:
  // The step that was loaded last, if the next may inline it.
  struct Inlinable {
    const runtime::Plan* plan;
    ImageKernel* kernel;
  };

  const InstructionSet& simd_;
  ProcessGroup group_;
  TileRunner workers_;
  GrowingBuffer staging_;
  Inlinable inlinable_{};
};

}  // namespace

std::unique_ptr<runtime::Queue> make_queue(const InstructionSet& simd, const runtime::QueueOptions& options) {
  return std::make_unique<Queue>(simd, options);
}

}  // namespace tilefuse::cpu
