#pragma once

#include <functional>

#include "backend/cuda/encoder.h"
#include "ir/ops/matmul.h"
#include "support/range.h"

namespace tilefuse::cuda {

// Encodes some rows of a product, counted over all its axes but the last. It must be given all of them, in
// order, and may do later ones early.
using RowEncoder = std::function<void(Range rows)>;

// Encodes what all the rows need. The op's inputs are the first `input_count` of the step's.
RowEncoder prepare_matmul(Encoder& encoder, const ir::MatMul& op, size_t input_count,
                          const ir::TensorView& output);

}  // namespace tilefuse::cuda
