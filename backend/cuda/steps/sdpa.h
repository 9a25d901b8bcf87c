// Puts an attention in the terms of cuDNN's scaled dot-product attention.
#pragma once

#include "backend/cuda/encoder.h"
#include "ir/ops/attention.h"

namespace tilefuse::cuda {

// The keys and the values are [batch..., positions, width], with the batch of the step's output. Gives false,
// and encodes nothing, unless the op is of halves, only scales its scores, and has an engine.
bool attend_with_cudnn(Encoder& encoder, const ir::Attention& op, const ir::TensorView& queries,
                       const ir::TensorView& keys, const ir::TensorView& values);

}  // namespace tilefuse::cuda
