#include "backend/cuda/faults.h"

#include "ir/ops/indexing.h"
#include "ir/ops/kv_cache.h"
#include "ir/ops/paged_attention.h"
#include "support/error.h"

namespace tilefuse::cuda {
namespace {

[[noreturn]] void refuse(const Fault& fault, const runtime::Plan& plan, const runtime::Step& step) {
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
