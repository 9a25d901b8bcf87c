// Puts a product in the terms of cuBLASLt.
#pragma once

#include <optional>

#include "backend/cuda/encoder.h"
#include "backend/cuda/steps/views.h"

namespace tilefuse::cuda {

// Of a product of this shape, as yet without its result. An operand whose strides will not do is copied.
Gemm gemm_of(Encoder& encoder, const ir::TensorView& a, const ir::TensorView& b, const ir::Extents& shape);

// Gives the Gemm a bias and a residual, if the epilogue starts by adding them, and returns the rest of it.
// The library's Relu is not specified for NaN, and its GELU is only the tanh form.
std::span<const Operation> take_additions(Gemm& gemm, const Code& epilogue, const Views& sides,
                                          const ir::TensorView& output);

// What computes these rows. A batch is done whole with its first row, and nothing is left for the others.
std::optional<Gemm> part_of(Gemm gemm, int64_t first_row, int64_t rows);

}  // namespace tilefuse::cuda
