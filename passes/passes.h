// The passes. stages.cc gives their order.
#pragma once

#include "passes/driver/pass.h"

namespace tilefuse::passes {

// Folding makes a constant of up to this size out of however little.
inline constexpr int64_t kAlwaysFoldedBytes = 16 << 20;

// Computes what depends only on weights and shapes.
bool fold_constants(PassContext& context);
// Whether the node joins float weights, such as a layer's experts, into a stack that would be costly to copy.
bool is_large_stack(const ir::Node& node);
// Leaves those for quantization, which can read their parts.
bool fold_all_but_stacks(PassContext& context);
// Has a product with matrices that are gathered from a stack of weights pick them itself.
bool index_experts(PassContext& context);
// Turns the ways in which exporters spell out a mixture of experts into such products.
bool raise_experts(PassContext& context);
// Moves each dequantization past the views and casts between it and a product or a gather.
bool sink_dequantize(PassContext& context);
// Removes ops that do nothing, and brings the rest into the forms that the fusions look for.
bool simplify(PassContext& context);
// Keeps one of each set of equal small constants, and of nodes that do the same to the same inputs.
bool merge_common_nodes(PassContext& context);

// Gives the codes of a dequantized operand to the matmul, convolution or gather that reads it.
bool fuse_dequantize(PassContext& context);
// The same, but only where the dequantization and its reader came from one ONNX operator.
bool rejoin_quantized_operators(PassContext& context);
// Has convolutions of codes sum them as integers, and pools and concatenations between them take codes.
bool keep_images_in_codes(PassContext& context);
// Turns what is left of the dequantizing of images into elementwise ops, which fuse.
bool spell_out_image_scales(PassContext& context);
// Folds a constant per-channel scale and shift, such as a batch norm, into a convolution's weight and bias.
bool fold_into_convolutions(PassContext& context);
// Spells a transposed convolution with few output channels as a pointwise one and a rearrangement.
bool widen_transposed_convolutions(PassContext& context);
// Raises a convolution's weights and biases that are nearly subnormal to where they are quick to multiply.
bool raise_tiny_weights(PassContext& context);
// Recognises GELU, SiLU and LeakyRelu where they are spelled out.
bool fuse_activations(PassContext& context);
// Recognises LayerNorm and RMSNorm where they are spelled out.
bool fuse_normalization(PassContext& context);
// Computes in float32 the half-precision steps around a sum that may overflow, as in a norm that was not
// fused.
bool widen_statistics(ir::Graph& graph);
// Recognises rotary embeddings where they are spelled out.
bool fuse_rotary(PassContext& context);
// Makes an embedding lookup read the weight of the output projection that it is tied to.
bool tie_embeddings(PassContext& context);
// Turns matmul, scale and mask, softmax, matmul into one Attention.
bool fuse_attention(PassContext& context);
// Grouped-query attention: broadcasts the keys and values that the model repeats for each query head.
bool group_heads(PassContext& context);
// Gives a product of codes the scales that the model multiplies its int32 result by.
bool scale_integer_products(PassContext& context);
// Turns products of one value with several weights, such as Q, K and V, into one wider product.
bool merge_projections(PassContext& context);
// Also those whose activation the next matmul can take as its prologue, such as the two of a SwiGLU.
bool merge_projections_and_gates(PassContext& context);
// Turns comparisons of integers with a table of constants into ones of floats, which can fuse.
bool compare_in_floats(PassContext& context);
// Joins elementwise ops into Maps, and Maps into the epilogue of the op before them.
bool fuse_elementwise(PassContext& context);
// Has convolutions apply a cheap function of their input as they read it, where no epilogue could take it.
bool fuse_prologues(PassContext& context);
// Has a matmul that rounds its rows first apply the norm or the elementwise work that makes them.
bool fuse_row_prologues(PassContext& context);
// Has a paged attention turn its own queries and keys.
bool fuse_rotary_into_attention(PassContext& context);

// Moves an all-reduce above a reshape that lies between it and its matmul, and below the sum of a token's
// experts.
bool hoist_all_reduce(PassContext& context);
// Joins a matmul and the all-reduce after it. It comes last, since no other pass handles MatMulAllReduce.
bool fuse_all_reduce(PassContext& context);

// The same as fuse_elementwise, but only for the ops that lead up to `value`.
bool fuse_elementwise_ending_in(ir::Graph& graph, ir::Value* value);

}  // namespace tilefuse::passes
