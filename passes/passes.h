// The passes, one file each. Every pass says whether it changed the graph.
#pragma once

#include "ir/graph.h"
#include "ir/remarks.h"
#include "passes/quantize_weights.h"
#include "passes/sharding.h"

namespace tilefuse::passes {

// Computes what depends only on weights and shapes.
bool fold_constants(ir::Graph& graph, ir::Remarks& remarks);
// Moves each dequantization past the views and casts between it and a matmul or a gather.
bool sink_dequantize(ir::Graph& graph, ir::Remarks& remarks);
// Removes ops that do nothing, and brings the rest into the forms that the fusions look for.
bool simplify(ir::Graph& graph, ir::Remarks& remarks);
// Keeps one of each set of equal small constants, and of nodes that do the same to the same inputs.
bool merge_common_nodes(ir::Graph& graph, ir::Remarks& remarks);

// Gives the codes of a dequantized operand to the matmul or the gather that reads it.
bool fuse_dequantize(ir::Graph& graph, ir::Remarks& remarks);
// The same, but only where both were one ONNX operator.
bool rejoin_quantized_operators(ir::Graph& graph, ir::Remarks& remarks);
// Turns the codes of a convolution's constant weight into values, once.
bool decode_convolution_weights(ir::Graph& graph, ir::Remarks& remarks);
// Sums in float32 where only a cast reads an integer convolution, and spells out the dequantizing of images.
bool convolve_codes_as_floats(ir::Graph& graph, ir::Remarks& remarks);
// Moves a constant scale and shift for each channel, such as a batch norm, into a convolution's weight and
// bias.
bool fold_into_convolutions(ir::Graph& graph, ir::Remarks& remarks);
// Recognises GELU, SiLU and LeakyRelu where they are spelled out.
bool fuse_activations(ir::Graph& graph, ir::Remarks& remarks);
// Recognises LayerNorm and RMSNorm where they are spelled out.
bool fuse_normalization(ir::Graph& graph, ir::Remarks& remarks);
// Computes in float32 the half-precision steps around a sum that may overflow, as in a norm that was not
// fused.
bool widen_statistics(ir::Graph& graph);
// Recognises rotary embeddings where they are spelled out.
bool fuse_rotary(ir::Graph& graph, ir::Remarks& remarks);
// Has an embedding read the weight of the head that it is tied to.
bool tie_embeddings(ir::Graph& graph, ir::Remarks& remarks);
// Turns matmul, scale and mask, softmax, matmul into one Attention.
bool fuse_attention(ir::Graph& graph, ir::Remarks& remarks);
// Has attention broadcast the keys and values that the model repeats for each query head.
bool group_heads(ir::Graph& graph, ir::Remarks& remarks);
// Gives a product of codes the scales that the model multiplies its int32 result by.
bool scale_integer_products(ir::Graph& graph, ir::Remarks& remarks);
// Turns products of one value with several weights, such as Q, K and V, into one wider product.
bool merge_projections(ir::Graph& graph, ir::Remarks& remarks);
// Joins elementwise ops into Maps, and Maps into the epilogue of the op before them.
bool fuse_elementwise(ir::Graph& graph, ir::Remarks& remarks);
// Has convolutions apply a cheap function of their input as they read it, where no epilogue could take it.
bool fuse_prologues(ir::Graph& graph, ir::Remarks& remarks);

// Moves an all-reduce above a reshape that parts it from its matmul.
bool hoist_all_reduce(ir::Graph& graph, ir::Remarks& remarks);
// Joins a matmul and the all-reduce after it. It comes last, since the other passes do not know the result.
bool fuse_all_reduce(ir::Graph& graph, ir::Remarks& remarks);

// The same as fuse_elementwise, but only for the ops that lead up to `value`.
bool fuse_elementwise_ending_in(ir::Graph& graph, ir::Value* value);

// The decoder with the inputs of ir/paged_inputs.h. Throws kUnsupported, with the reason, if it is none.
ir::Graph page_cache(const ir::Graph& decoder, std::optional<ElementType> cache_type);

struct Options {
  bool fuse = true;
  Precision precision;
  int ranks = 1;  // To shard the model over.
  bool pages_cache = false;
  std::optional<ElementType> cache_type = std::nullopt;
  bool sums_scaled_codes_exactly = true;  // Of the target. If not, an int32 product must stay one.
};

struct Optimized {
  std::vector<ir::Graph> shards;  // One for each rank.
  std::vector<Replica> replicas;
};

// Runs the clean-ups to a fixed point, and then the fusions and the sharding. Verifies a graph after each.
Optimized optimize(ir::Graph graph, const Options& options, ir::Remarks& remarks);

}  // namespace tilefuse::passes
