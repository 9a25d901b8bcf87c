// Products of FP8 codes with scales for blocks of 128, which cuBLASLt multiplies on Hopper's FP8 tensor
// cores.
#pragma once

#include <optional>

#include "backend/cuda/encoder.h"
#include "ir/ops/matmul.h"

namespace tilefuse::cuda {

// The Gemm, with no result yet, if the model has both operands in that form: E4M3 activations in blocks of 1
// by 128, and one matrix of E4M3 weights in blocks of 128 by 128. `positions` are those of the op's inputs.
std::optional<Gemm> fp8_gemm_of(Encoder& encoder, const ir::MatMul& op, std::span<const int64_t> positions);

}  // namespace tilefuse::cuda
