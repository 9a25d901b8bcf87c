#pragma once

#include <functional>

#include "backend/cuda/encoder.h"
#include "ir/ops/matmul.h"

namespace tilefuse::cuda {

// Consecutive rows of a tensor, counted over all its axes but the last.
struct Rows {
  int64_t first;
  int64_t count;
};

// Encodes some rows of a product. It must be given all of them, in order, and may do later ones early.
using RowEncoder = std::function<void(Rows rows)>;

// Encodes what all the rows need. The op's inputs are the first `input_count` of the step's.
RowEncoder prepare_matmul(Encoder& encoder, const ir::MatMul& op, size_t input_count,
                          const ir::TensorView& output);

}  // namespace tilefuse::cuda
