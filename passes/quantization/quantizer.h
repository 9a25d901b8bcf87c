// Rounds a float weight to the nearest values of a format of fewer bits.
#pragma once

#include <optional>

#include "passes/quantization/formats.h"

namespace tilefuse::passes {

// The codes stand for the weight with its rows divided by `input_scales`, and then rotated.
struct QuantizedWeight {
  std::string_view format;
  ir::Encoding encoding;
  ir::QuantizedTensor<ir::Tensor> parts;
  bool is_rotated = false;
  std::optional<ir::Tensor> input_scales = std::nullopt;  // One for each k. The other operand takes them.
  double relative_error = 0;  // The norm of the difference, over that of the weight.
  std::optional<double> output_error = std::nullopt;

  // With no codes or scales set. Each row of the codes starts on a byte, so threads can share them out.
  // `largest` is the largest magnitude that it has to hold.
  static QuantizedWeight allocate(const ir::Extents& shape, const WeightFormat& format, float largest);

  float outer_scale() const;
  int64_t bytes() const;
};

// ir::rotate_blocks down each column of dense float32 matrices.
void rotate_columns(const ir::TensorView& dense, float factor);

// `weight` is [..., K, N], and is first rotated along K if so asked. Throws kInvalidModel if it holds NaN or
// an infinity.
QuantizedWeight round_to_nearest(const ir::TensorView& weight, const WeightFormat& format, bool rotates);
// The same for a weight of this shape, whose matrices may lie anywhere. It copies only a strip of one at a
// time.
QuantizedWeight round_to_nearest(std::span<const ir::TensorView> matrices, const ir::Extents& shape,
                                 const WeightFormat& format, bool rotates);

std::vector<ir::TensorView> matrices_in(const ir::TensorView& weight);

}  // namespace tilefuse::passes
