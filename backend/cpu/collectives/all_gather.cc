// Each rank's columns arrive as a dense tensor in staging memory, and are copied to their place from there.
#include <fmt/ranges.h>

#include "backend/cpu/collectives/steps.h"
#include "ir/ops/collective.h"
#include "support/error.h"

namespace tilefuse::cpu {
namespace {

class AllGatherStep final : public LoadedStep {
 public:
  AllGatherStep(const KernelContext& context, ProcessGroup& group)
      : op_(*context.step.op.as<ir::AllGather>()), group_(group), parts_(op_.widths.size()) {
    if (op_.rank != group.world().rank || std::ssize(parts_) != group.world().size)
      fail(ErrorKind::kInvalidPlan, "a step is for rank {} of {}, not for this one", op_.rank, parts_.size());
    collective_.place = ir::describe(context.step.nodes);
  }

  void bind(const ir::Evaluation& tensors) override {
    input_ = tensors.inputs[0];
    output_ = tensors.output();
    collective_.handshake =
        runtime::Handshake::of(group_.plan_checksum(), "at collective {}, the gathering of {}[{}]",
                               op_.sequence, output_.type, fmt::join(output_.shape, ", "));
  }

  int64_t staging_bytes() const override { return ir::byte_count(output_.type, output_.shape); }

  void prepare(TileRunner& /*workers*/, std::byte* staging) override {
    for (size_t rank = 0; rank < parts_.size(); ++rank) {
      parts_[rank] = std::span(staging, ir::byte_count(output_.type, shape_of(rank)));
      staging += parts_[rank].size();
    }
  }

  void run(TileRunner& /*workers*/, const runtime::Tracer& tracer) override {
    ir::copy_elements(input_, staged(op_.rank));
    tracer.for_chunk(0).record(runtime::Trace::kCommunicationQueue,
                               [&] { group_.all_gather(collective_, parts_[op_.rank], parts_); });
    int64_t column = 0;
    for (size_t rank = 0; rank < parts_.size(); column += op_.widths[rank++])
      ir::copy_elements(staged(rank), output_.narrowed(output_.rank() - 1, column, op_.widths[rank]));
  }

 private:
  ir::Extents shape_of(size_t rank) const {
    ir::Extents shape = output_.shape;
    shape.back() = op_.widths[rank];
    return shape;
  }
  ir::TensorView staged(size_t rank) const {
    return ir::TensorView::dense(output_.type, shape_of(rank), parts_[rank].data());
  }

  const ir::AllGather& op_;
  ProcessGroup& group_;
  Collective collective_;
  ir::TensorView input_;
  ir::TensorView output_;
  std::vector<std::span<std::byte>> parts_;
};

}  // namespace

std::unique_ptr<LoadedStep> make_all_gather(const KernelContext& context, ProcessGroup& group) {
  return std::make_unique<AllGatherStep>(context, group);
}

}  // namespace tilefuse::cpu
