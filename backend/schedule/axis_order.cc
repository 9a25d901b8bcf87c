#include "backend/schedule/axis_order.h"

#include "ir/ops/views.h"

namespace tilefuse::schedule {

// A result that is only transposed is written in its transposed order, so that what follows finds it
// dense. The last axis has to stay, since kernels store whole vectors along it.
ir::Axes choose_axis_order(const ir::Value& result, const Placement& /*placement*/) {
  const ir::Node* reader = result.sole_consumer();
  const auto* transpose = reader ? reader->op().as<ir::Transpose>() : nullptr;
  const ir::Axes row_major = ir::all_axes(result.rank());
  return transpose && !row_major.empty() && transpose->permutation.back() == row_major.back()
             ? transpose->permutation
             : row_major;
}

}  // namespace tilefuse::schedule
