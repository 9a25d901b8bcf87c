#pragma once

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/microkernels/microkernel.h"

namespace tilefuse::cpu {

// For an indexed MatMul whose left operand has no scales.
KernelPointer make_indexed_matmul(const KernelContext& context, const ProductKind& product);

}  // namespace tilefuse::cpu
