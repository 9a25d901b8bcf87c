// The tuned kernels. Each maker gives null for a step that it cannot run.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string_view>

#include "backend/cpu/tiled_kernel.h"
#include "ir/quantization.h"

namespace tilefuse::cpu {

using KernelPointer = std::unique_ptr<TiledKernel>;

KernelPointer make_attention(const KernelContext& context);
KernelPointer make_conv(const KernelContext& context);
KernelPointer make_copy(const KernelContext& context);
KernelPointer make_custom(const KernelContext& context);
KernelPointer make_dequantize(const KernelContext& context);
KernelPointer make_fourier(const KernelContext& context);
KernelPointer make_image_norm(const KernelContext& context);
KernelPointer make_image_pool(const KernelContext& context);
KernelPointer make_image_stream(const KernelContext& context);
KernelPointer make_indexed(const KernelContext& context);
KernelPointer make_integer_map(const KernelContext& context);
KernelPointer make_interpolate(const KernelContext& context);
KernelPointer make_linear_attention(const KernelContext& context);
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
KernelPointer make_roi_align(const KernelContext& context);
KernelPointer make_rotary(const KernelContext& context);
KernelPointer make_scan(const KernelContext& context);
KernelPointer make_softmax(const KernelContext& context);
KernelPointer make_stateful_conv(const KernelContext& context);
KernelPointer make_suppress_boxes(const KernelContext& context);
KernelPointer make_top_positions(const KernelContext& context);
KernelPointer make_tree_ensemble(const KernelContext& context);

// The first that takes a step wins, so those for images come before the general ones.
inline constexpr std::array kKernelMakers{make_image_norm,     make_image_pool,    make_image_stream,
                                          make_attention,      make_conv,          make_copy,
                                          make_dequantize,     make_fourier,       make_indexed,
                                          make_integer_map,    make_interpolate,   make_linear_attention,
                                          make_lookup,         make_map,           make_matmul,
                                          make_normalize,      make_pad,           make_paged_attention,
                                          make_pool,           make_random,        make_reduce,
                                          make_resize,         make_roi_align,     make_rotary,
                                          make_scan,           make_softmax,       make_stateful_conv,
                                          make_suppress_boxes, make_top_positions, make_tree_ensemble};

// The user's kernel for a Custom, or that of the maker which takes the step, or null.
KernelPointer make_tuned_kernel(const KernelContext& context);
// That, or else the op's own `evaluate` as a single tile.
KernelPointer make_kernel(const KernelContext& context);
// A program that fits float lanes, in place of the step's op.
KernelPointer make_program_kernel(const KernelContext& context, const ir::Program& program,
                                  size_t input_count);

// Whether make_image_pool or make_image_stream takes an op, if its channels lie last.
bool pools_images(const ir::Op& op, std::span<const ir::Type> inputs, const InstructionSet& simd);
bool streams_images(const ir::Op& op, std::span<const ir::Type> inputs);

// Whether elements come out of float32 lanes as they went in.
inline bool passes_through_lanes(ElementType type) {
  return ir::is_float32_or_half(type) || type == ElementType::kInt8 || type == ElementType::kUint8;
}

// The operand of a step that its kernel can read packed.
struct PackableWeight {
  ir::Encoding encoding;
  ir::QuantizedTensor<int64_t> positions;  // Among the step's inputs.
  std::string_view preferred_layout;       // Of the codes.
  std::string_view other_layout;           // What it reads besides panels.
};

// These give nothing for an op that their kernel does not take.
std::optional<PackableWeight> conv_weight(const ir::Op& op, std::span<const ir::Type> inputs);
std::optional<PackableWeight> lookup_weight(const ir::Op& op, std::span<const ir::Type> inputs);
std::optional<PackableWeight> matmul_weight(const ir::Op& op, std::span<const ir::Type> inputs);

}  // namespace tilefuse::cpu
