#include "frontend/operators/common/growth.h"

#include "ir/ops/indexing.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend {

ir::Value* Growth::gain(NodeView& node, int64_t axis_if_none) const {
  if (!axis) return node.add(ir::Slice{axis_if_none, 0, 0}, {base});
  return pieces.size() == 1 ? pieces.front() : node.add(ir::Concat{*axis}, pieces);
}

Growth growth_of(ir::Value* value, const ir::Value* stop) {
  Growth growth{value};
  if (!value->uses().empty() || ir::is_sub_byte(value->element())) return growth;
  while (growth.base != stop) {
    const auto* concat = growth.base->producer_as<ir::Concat>();
    if (!concat || concat->axis != growth.axis.value_or(concat->axis)) break;
    const ir::Values& inputs = growth.base->producer()->inputs();
    if (inputs.size() > 1) growth.axis = concat->axis;
    growth.pieces.insert(growth.pieces.begin(), inputs.begin() + 1, inputs.end());
    growth.base = inputs.front();
  }
  return growth;
}

}  // namespace tilefuse::frontend
