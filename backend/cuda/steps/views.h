// From the IR's views of tensors to those of kernels.
#pragma once

#include <vector>

#include "backend/cuda/kernels/advance.h"
#include "backend/cuda/kernels/coded.h"
#include "backend/cuda/kernels/formula.h"
#include "ir/quantization.h"

namespace tilefuse::cuda {

using Views = std::vector<ir::TensorView>;

Format format_of(ElementType type);
Elements elements_of(const ir::TensorView& view);
// These take a rank of at least 2.
RowAxes row_axes_of(const ir::TensorView& view);
Access access_of(const ir::TensorView& view);
// This takes a rank of 1 or 2.
IndexTable table_of(const ir::TensorView& view);
Coded coded_of(const ir::Encoding& encoding, const ir::QuantizedTensor<ir::TensorView>& parts);

// The product of all the sizes but the last.
int64_t row_count(const ir::TensorView& view);
// The view with a new axis of stride 0 in front of `axis`.
ir::TensorView with_axis(ir::TensorView view, size_t axis, int64_t size = 1);
ir::TensorView without_axis(ir::TensorView view, size_t axis);
ir::TensorView last_two_swapped(ir::TensorView view);

// Merges the leading axes of views that agree in all but their last axis. At least two axes remain.
void merge_rows(Views& views);
// Merges all axes of views of one shape, after sorting the axes into the first view's order in memory. So it
// is only for elements that may be visited in any order.
void merge_elements(Views& views);

// From merged views: an output, and then its program's inputs.
Operands operands_of(std::span<const ir::TensorView> views);
// `sides` are the inputs of an epilogue but the first. They and `others` are broadcast along the output's
// rows, and `others` are given back on the formula's axes.
Formula epilogue_of(const Code& code, const ir::TensorView& output, const Views& sides,
                    std::span<ir::TensorView> others = {});

}  // namespace tilefuse::cuda
