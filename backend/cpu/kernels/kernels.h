// The tuned kernels. Each maker gives null for a step that it cannot run.
#pragma once

#include <memory>
#include <string>

#include "backend/cpu/tiled_kernel.h"

namespace tilefuse::cpu {

using KernelPointer = std::unique_ptr<TiledKernel>;

KernelPointer make_attention(const KernelContext& context);
KernelPointer make_conv(const KernelContext& context);
KernelPointer make_copy(const KernelContext& context);
KernelPointer make_custom(const KernelContext& context);
KernelPointer make_dequantize(const KernelContext& context);
KernelPointer make_gather(const KernelContext& context);
KernelPointer make_lookup(const KernelContext& context);
KernelPointer make_map(const KernelContext& context);
KernelPointer make_matmul(const KernelContext& context);
KernelPointer make_normalize(const KernelContext& context);
KernelPointer make_pad(const KernelContext& context);
KernelPointer make_paged_attention(const KernelContext& context);
KernelPointer make_pool(const KernelContext& context);
KernelPointer make_random(const KernelContext& context);
KernelPointer make_reduce(const KernelContext& context);
KernelPointer make_resize(const KernelContext& context);
KernelPointer make_rotary(const KernelContext& context);
KernelPointer make_softmax(const KernelContext& context);
KernelPointer make_top_positions(const KernelContext& context);

// The first of the above that takes the step, or null.
KernelPointer make_tuned_kernel(const KernelContext& context);
// That, or else the op's own `evaluate` as a single tile.
KernelPointer make_kernel(const KernelContext& context);
// A program that fits float lanes, in place of the step's op.
KernelPointer make_program_kernel(const KernelContext& context, const ir::Program& program,
                                  size_t input_count);

// Whether make_matmul or make_lookup takes this op, and so can read its weight in panels.
bool is_tuned_lookup(const ir::Op& op);
bool is_tuned_matmul(const ir::Op& op, std::span<const ir::Type> inputs);
// Whether make_conv takes this op, and can read its weight in panels.
bool is_conv_in_panels(const ir::Op& op, std::span<const ir::Type> inputs);

}  // namespace tilefuse::cpu
