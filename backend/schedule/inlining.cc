#include "backend/schedule/inlining.h"

#include <ranges>

#include "ir/ops/convolution.h"
#include "ir/ops/spatial.h"

namespace tilefuse::schedule {
namespace {

runtime::TypedOp typed(const ir::Node& node) { return {node.op(), ir::types_of(node.inputs())}; }

// Elementwise steps read each element once, so they gain nothing from inlining unless they are inlined
// themselves.
bool reads_windows(const ir::Node& node) { return node.op().as<ir::Conv>() || node.op().as<ir::Pool>(); }

}  // namespace

// From the last step back, so that a chain ends where a block of a network does.
NodeSet choose_inlinable(const Placement& placement, const Offload& offload, const runtime::Device& device) {
  NodeSet inlinable;
  const ir::Node* reader = nullptr;
  size_t length = 0;
  const auto can_inline = [&](const ir::Node& node) {
    if (node.outputs().size() != 1 || offload.runs_on_device(node) || offload.runs_on_device(*reader))
      return false;
    const ir::Value& result = *node.output();
    return result.uses().size() == 1 && result.sole_consumer() == reader && result.rank() >= 3 &&
           placement.axis_orders.at(&result) == ir::channels_last(result.rank()) &&
           device.host().can_inline(typed(node), typed(*reader), result.uses().front().operand);
  };
  for (const ir::Node* node : std::views::reverse(placement.order)) {
    if (node->op().is_view()) continue;
    const bool has_room =
        reader && length < runtime::Tuning::kMaxInlined && (length > 0 || reads_windows(*reader));
    length = has_room && can_inline(*node) ? length + 1 : 0;
    if (length > 0) inlinable.insert(node);
    reader = node;
  }
  return inlinable;
}

}  // namespace tilefuse::schedule
