// Rounds a float weight to a format of fewer bits.
#pragma once

#include <string_view>
#include <vector>

#include "ir/quantization.h"

namespace tilefuse::passes {

struct WeightFormat {
  std::string_view name;
  ElementType codes;
  ElementType scale;
  int64_t block_size;      // Along K.
  bool has_square_blocks;  // Otherwise a block lies in one column.
  // Candidates for the code value that a block's most extreme element is scaled to. The one with the least
  // squared error is taken. A negative one, such as int4's -8, allows a negative scale, so that the extreme
  // always lands on the longer side of the integers' range.
  std::vector<float> targets;
};

std::span<const WeightFormat> weight_formats();

struct QuantizedWeight {
  ir::Encoding encoding;
  ir::QuantizedTensor<ir::Tensor> parts;
  double relative_error;  // The norm of the difference, over that of the weight.
};

// `weight` is [..., K, N], and is first rotated along K if so asked. Throws kInvalidModel if it holds NaN or
// an infinity.
QuantizedWeight quantize(const ir::TensorView& weight, const WeightFormat& format, bool rotates);

}  // namespace tilefuse::passes
