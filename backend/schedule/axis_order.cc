#include "backend/schedule/axis_order.h"

#include <algorithm>

#include "ir/ops/convolution.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"

namespace tilefuse::schedule {
namespace {

using ir::channels_last;
using AxisOrder = ir::OpTraits::AxisOrder;

// Whether a convolution reads the value, or what a few steps that keep its order make of it.
bool leads_to_convolution(const ir::Value& value, int reach = 4) {
  return reach > 0 && std::ranges::any_of(value.uses(), [&](const ir::Use& use) {
           const ir::Op& op = use.node->op();
           const AxisOrder order = op.traits().axis_order;
           if (order == AxisOrder::kChannelsLast) return use.operand == 0;
           return (order == AxisOrder::kSameAsInputs || op.as<ir::Slice>()) &&
                  use.node->outputs().size() == 1 && use.node->output()->rank() == value.rank() &&
                  leads_to_convolution(*use.node->output(), reach - 1);
         });
}

bool lies_channels_last(const ir::Value* owner, const Placement& placement) {
  const auto order = placement.axis_orders.find(owner);
  return order != placement.axis_orders.end() && owner->rank() >= 3 &&
         order->second == channels_last(owner->rank());
}

bool prefers_channels_last(const ir::Value& result, const Placement& placement) {
  if (result.rank() < 3 || result.shape()[1] == 1 || ir::is_sub_byte(result.element())) return false;
  const ir::Node& node = *result.producer();
  if (const auto* norm = node.op().as<ir::Normalize>()) {  // Of each channel, after a convolution.
    const ir::Value* input = node.input(0);
    const auto& [owner, layout] = placement.places.at(input);
    return norm->centered && input->element() == ElementType::kFloat32 && input->rank() == 3 &&
           result.rank() == 3 && input->shape()[1] == result.shape()[1] && layout.strides[1] == 1 &&
           input->shape()[2] != 1 && lies_channels_last(owner, placement);
  }
  const AxisOrder wanted = node.op().traits().axis_order;
  if (wanted != AxisOrder::kSameAsInputs) return wanted == AxisOrder::kChannelsLast;

  // A transposed matrix has its channels last too, which matters only if it is on its way to a convolution.
  const bool is_convolved = leads_to_convolution(result);
  return std::ranges::any_of(node.inputs(), [&](const ir::Value* input) {
    const auto& [owner, layout] = placement.places.at(input);
    if (input->rank() != result.rank() || layout.strides[1] != 1 || input->shape()[1] == 1 ||
        ir::product(std::span(input->shape()).subspan(2)) == 1)
      return false;
    return is_convolved || lies_channels_last(owner, placement);
  });
}

// Whether a reshape or an output would need a copy of the value, if it lay like this.
bool needs_copy(const ir::Value& value, const ir::Layout& layout) {
  if (value.is_graph_output() && !layout.is_dense(value.shape())) return true;
  return std::ranges::any_of(value.uses(), [&](const ir::Use& use) {
    if (!use.node->op().is_view()) return false;
    const std::optional<ir::Layout> view = use.node->op().view(value.type(), layout);
    return !view || needs_copy(*use.node->output(), *view);
  });
}

}  // namespace

ir::Axes choose_order_for_view(const ir::Node& view) {
  const ir::Value& source = *view.input(0);
  const ir::Value& result = *view.output();
  ir::Axes order = ir::all_axes(source.rank());
  if (result.rank() < 3 || source.rank() < 3 || !leads_to_convolution(result)) return order;
  for (size_t turn = 2; turn < order.size(); ++turn) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
    const std::optional<ir::Layout> layout =
        view.op().view(source.type(), ir::Layout::in_order(source.shape(), order));
    if (layout && layout->strides[1] == 1 && !needs_copy(result, *layout)) return order;
  }
  return ir::all_axes(source.rank());
}

ir::Axes choose_axis_order(const ir::Value& result, const Placement& placement) {
  const ir::Axes row_major = ir::all_axes(result.rank());
  if (prefers_channels_last(result, placement)) {
    const auto is_copied = [&](const ir::Axes& order) {
      return needs_copy(result, ir::Layout::in_order(result.shape(), order));
    };
    const ir::Axes order = channels_last(result.rank());
    return is_copied(order) && !is_copied(row_major) ? row_major : order;
  }

  // A result that is only transposed is written in its transposed order, so that what follows finds it
  // dense. The last axis has to stay, since kernels store whole vectors along it.
  const ir::Node* reader = result.sole_consumer();
  const auto* transpose = reader ? reader->op().as<ir::Transpose>() : nullptr;
  return transpose && !row_major.empty() && transpose->permutation.back() == row_major.back()
             ? transpose->permutation
             : row_major;
}

}  // namespace tilefuse::schedule
