// Puts a product in the terms of cuBLASLt.
#pragma once

#include <optional>

#include "backend/cuda/encoder.h"
#include "backend/cuda/steps/views.h"

namespace tilefuse::cuda {

// The Gemm for a product of this shape, with no result yet. An operand with unsuitable strides is copied.
Gemm gemm_of(Encoder& encoder, const ir::TensorView& a, const ir::TensorView& b, const ir::Extents& shape);

// Gives the Gemm a bias and a residual, if the epilogue starts by adding them, and returns the rest of it.
// The library's Relu is not specified for NaN, and its GELU is only the tanh form.
std::span<const Operation> take_additions(Gemm& gemm, const Code& epilogue, const Views& sides,
                                          const ir::TensorView& output);

// The Gemm for these rows. One with a batch or scales is not split: row 0 gets all of it, and later rows
// nothing.
std::optional<Gemm> part_of(Gemm gemm, int64_t first_row, int64_t rows);

}  // namespace tilefuse::cuda
