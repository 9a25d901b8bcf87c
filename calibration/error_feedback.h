// Chooses the codes of a weight so that each rounding makes up for those before it.
//
// For a column w, it seeks the quantized q that makes |U (q - w) - z| least, where U is upper triangular. Row
// k of that involves only the elements from k on. So they are rounded from the last to the first, each to the
// value that cancels its row: Babai's nearest plane algorithm, which is also GPTQ and LDLQ. Each block is
// rounded with several scales, and keeps the one that leaves least.
#pragma once

#include <optional>
#include <vector>

#include "calibration/matrix.h"
#include "passes/quantization/quantizer.h"
#include "support/range.h"

namespace tilefuse::calibration {

// The U for some of a weight's blocks.
struct Metric {
  std::vector<Range> blocks;  // Of the weight's rows, in the order that U has them.
  Matrix upper;
};

// Sets the codes and the scales of `result` in the metric's blocks, and puts their values in place of those
// in `weight`. The rows of `offsets`, which is z, are in U's order. Adds to `losses` each column's squared
// norm.
void round_with_feedback(const Metric& metric, const std::optional<Matrix>& offsets,
                         const passes::WeightFormat& format, const Matrix& weight,
                         const passes::QuantizedWeight& result, std::span<double> losses);

}  // namespace tilefuse::calibration
