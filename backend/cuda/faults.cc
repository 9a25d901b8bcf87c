#include "backend/cuda/faults.h"

#include "ir/ops/indexing.h"
#include "ir/ops/kv_cache.h"
#include "ir/ops/paged_attention.h"
#include "ir/ops/recurrent_state.h"
#include "support/error.h"

namespace tilefuse::cuda {
namespace {

// The op's own reader throws for one of the two.
void refuse_slots(int64_t token, const int64_t& read, const int64_t& write, int64_t count) {
  const auto for_each_token = [&](const int64_t& slot) {
    return ir::TensorView::dense(ElementType::kInt64, {1}, &slot).broadcast_to({token + 1});
  };
  const std::array inputs{for_each_token(read), for_each_token(write)};
  const ir::StateSlots slots(inputs, count);
  slots.read_by(token);
  slots.written_by(token);
}

void refuse(const Fault& fault, const runtime::Plan& plan, const runtime::Step& step) {
  const auto [a, b, c, d] = fault.details;
  switch (fault.kind) {
    using enum Fault::Kind;
    case kIndex: ir::refuse_index(c != 0 ? ir::Integer{static_cast<uint64_t>(a)} : a, b);
    case kOutOfRange:
      ir::PageTable::refuse(static_cast<ir::PagedAttention::Input>(ir::PagedAttention::kSlots + a), b, c, d);
    case kBeyondTable: ir::AdvanceStep::refuse_position(a, b, c, d);
    case kOverflow:
      ir::AdvanceStep::refuse_value(a, b, ir::Integer{c} << 64 | static_cast<uint64_t>(d),
                                    plan.values[step.outputs[b]].type.element);
    case kStateSlots: return refuse_slots(a, b, c, d);
    default: ir::refuse_division_by_zero();
  }
}

}  // namespace

Faults::Faults(const Gpu& gpu, const Stream& stream)
    : stream_(stream), is_claimed_(gpu.allocate(sizeof(int))), record_(gpu.allocate_pinned(sizeof(Fault))) {
  clear();
}

FaultReporter Faults::reporter_for(const runtime::Plan& plan, const runtime::Step& step) {
  sources_.push_back({plan, step});
  return {&at<int>(is_claimed_.get()), &at<Fault>(record_.get()), static_cast<int>(sources_.size() - 1)};
}

void Faults::clear() {
  at<Fault>(record_.get()) = {};
  stream_.copy(is_claimed_.get(), record_.get(), sizeof(int));
  stream_.finish();
}

void Faults::throw_if_any() {
  const Fault fault = at<Fault>(record_.get());
  if (fault.kind == Fault::Kind::kNone) return;
  clear();
  const Source& source = sources_[fault.source];
  with_context(ir::describe(source.step.nodes), [&] { refuse(fault, source.plan, source.step); });
}

}  // namespace tilefuse::cuda
