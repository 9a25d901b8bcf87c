// The matmul, if there is one, writes its result to staging memory a chunk at a time. The communication
// queue reduces each finished chunk while the workers compute the next. The epilogue then runs on the whole.
#include <fmt/ranges.h>

#include "backend/cpu/collectives/chunks.h"
#include "backend/cpu/collectives/steps.h"
#include "backend/cpu/kernels/kernels.h"
#include "ir/ops/collective.h"

namespace tilefuse::cpu {
namespace {

using runtime::Trace;
using runtime::Tracer;

// Within a host a transfer is a copy, which takes a core as the product does, so overlap gains nothing.
// Between hosts only the last chunk's transfer is exposed, but each chunk costs a round trip.
int64_t choose_turns(int64_t bytes, const runtime::World& world) {
  constexpr int64_t kLeastBytes = 64 << 10;
  constexpr int64_t kMostTurns = 16;
  return world.spans_hosts ? std::clamp<int64_t>(bytes / kLeastBytes, 1, kMostTurns) : 1;
}

class AllReduceStep final : public LoadedStep {
 public:
  AllReduceStep(const KernelContext& context, ProcessGroup& group)
      : group_(group),
        sequence_(ir::sequence_of(context.step.op).value()),
        product_step_(product_of(context.step)) {
    const runtime::Step& step = context.step;
    const ir::Types types = context.plan.types_of(step.inputs);
    const auto* fused = step.op.as<ir::MatMulAllReduce>();
    const ir::AllReduce& op = fused ? fused->reduce : *step.op.as<ir::AllReduce>();
    reduction_ = op.reduction;
    partial_type_ = fused ? fused->partial_type(types) : types.front();
    collective_.place = ir::describe(step.nodes);
    if (product_step_) product_ = make_kernel({context.plan, *product_step_, context.simd, context.threads});
    if (op.epilogue.empty()) return;
    epilogue_inputs_.resize(1 + types.size() - (fused ? fused->matmul_inputs : 1));
    epilogue_ = make_program_kernel(context, op.epilogue, epilogue_inputs_.size());
  }

  void bind(const ir::Evaluation& tensors) override {
    tensors_ = tensors;
    staging_ = nullptr;
    const ElementType type = partial_type_.element;
    shape_ = ir::evaluate(partial_type_.shape, tensors.symbols);
    const int64_t bytes = ir::byte_count(type, shape_);
    const int64_t turns = !product_ || group_.world().size == 1 ? 1 : product_step_->tuning.turns;
    chunks_ = {shape_, turns > 0 ? turns : choose_turns(bytes, group_.world())};
    collective_.handshake = runtime::Handshake::of(
        group_.plan_checksum(), "at collective {}, the {} of {}[{}] in {} chunk{}", sequence_, reduction_,
        type, fmt::join(shape_, ", "), chunks_.count(), chunks_.count() == 1 ? "" : "s");

    packed_offset_ = product_ || epilogue_ ? round_up(bytes, kAlignment) : 0;
    inbox_offset_ = packed_offset_ + round_up(ir::bytes_of(type, chunks_.largest()), kAlignment);
    staging_bytes_ = inbox_offset_ + group_.inbox_bytes(type, chunks_.largest());
  }

  int64_t staging_bytes() const override { return staging_bytes_; }
  const TiledKernel* first_kernel() const override { return product_.get(); }

  void prepare(TileRunner& workers, std::byte* staging) override {
    if (staging != staging_) bind_kernels(staging);
    for (const TiledKernel* kernel : {product_.get(), epilogue_.get()}) {
      if (kernel) workers.reserve(kernel->work());
    }
    if (chunks_.count() == 1) {
      collective_.idle = [&workers] { workers.prefetch_some(); };
    } else {
      collective_.idle = nullptr;  // The communication queue has a thread of its own.
      group_.queue();
    }
  }

  void run(TileRunner& workers, const Tracer& tracer) override {
    tracer_ = tracer;
    if (chunks_.count() > 1) {
      overlap(workers);
    } else {
      if (product_) compute(workers, 0);
      reduce(0);
    }
    if (epilogue_) workers.run(*epilogue_, tracer);
  }

 private:
  void bind_kernels(std::byte* staging) {
    staging_ = staging;
    partial_ = ir::TensorView::dense(partial_type_.element, shape_, staging);
    if (product_) {
      product_->bind({tensors_.inputs.first(product_step_->inputs.size()), {&partial_, 1}, tensors_.symbols});
      tiles_.sort(*product_, chunks_);
    }
    if (epilogue_) {
      epilogue_inputs_.front() = partial_;
      std::ranges::copy(tensors_.inputs.last(epilogue_inputs_.size() - 1), epilogue_inputs_.begin() + 1);
      epilogue_->bind({epilogue_inputs_, tensors_.outputs, tensors_.symbols});
    }
  }

  void overlap(TileRunner& workers) {
    runtime::Communicator& communicator = group_.communicator();
    communicator.set_background(true);
    try {
      for (int64_t chunk = 0; chunk < chunks_.count(); ++chunk) {
        compute(workers, chunk);
        group_.queue().enqueue([this, chunk] { reduce(chunk); });
      }
    } catch (const std::exception& error) {
      // The queue must be done with this step's memory, and will be at once.
      communicator.set_background(false);
      communicator.abort(error.what());
      group_.queue().drain();
      throw;
    }
    communicator.set_background(false);
    group_.queue().finish();
  }

  void compute(TileRunner& workers, int64_t chunk) const {
    const Tracer tracer = tracer_.for_chunk(chunk);
    tracer.record(Trace::kComputeQueue, [&] {
      for (size_t phase = 0; phase < Work::kPhases; ++phase)
        workers.run(*product_, phase, tiles_.tiles(phase, chunk), tracer);
    });
  }

  void reduce(int64_t chunk) const {
    tracer_.for_chunk(chunk).record(Trace::kCommunicationQueue, [&] {
      const ir::TensorView from = chunks_.of(product_ ? partial_ : tensors_.inputs[0], chunk);
      const ir::TensorView to = chunks_.of(epilogue_ ? partial_ : tensors_.output(), chunk);
      const ir::TensorView packed = ir::TensorView::dense(from.type, from.shape, staging_ + packed_offset_);
      if (!from.is_dense()) ir::copy_elements(from, packed);
      group_.all_reduce(collective_, reduction_, from.is_dense() ? from : packed,
                        to.is_dense() ? to.data : packed.data, staging_ + inbox_offset_);
      if (!to.is_dense()) ir::copy_elements(packed, to);
    });
  }

  ProcessGroup& group_;
  int64_t sequence_;
  ir::Reduction reduction_;
  ir::Type partial_type_;
  std::optional<runtime::Step> product_step_;
  KernelPointer product_;
  KernelPointer epilogue_;

  ir::Evaluation tensors_;
  ir::Extents shape_;
  Collective collective_;
  Chunks chunks_;
  TilesByChunk tiles_;
  std::vector<ir::TensorView> epilogue_inputs_;
  Tracer tracer_;

  // The staging memory holds the partial result, one chunk made dense, and what the others send of that.
  std::byte* staging_ = nullptr;
  ir::TensorView partial_;
  int64_t packed_offset_ = 0;
  int64_t inbox_offset_ = 0;
  int64_t staging_bytes_ = 0;
};

}  // namespace

std::optional<runtime::Step> product_of(const runtime::Step& step) {
  const auto* fused = step.op.as<ir::MatMulAllReduce>();
  if (!fused) return std::nullopt;
  runtime::Step product = step;
  product.op = fused->matmul;
  product.inputs.resize(fused->matmul_inputs);
  return product;
}

std::unique_ptr<LoadedStep> make_all_reduce(const KernelContext& context, ProcessGroup& group) {
  return std::make_unique<AllReduceStep>(context, group);
}

}  // namespace tilefuse::cpu
