add_library(tilefuse_passes STATIC
  fold_constants.cc
  fuse_activations.cc
  fuse_attention.cc
  fuse_dequantize.cc
  fuse_elementwise.cc
  fuse_normalization.cc
  merge_common_nodes.cc
  merge_projections.cc
  move_past.cc
  pattern.cc
  pipeline.cc
  quantize_weights.cc
  quantized_operand.cc
  quantizer.cc
  reblock.cc
  rewriter.cc
  simplify.cc
  sink_dequantize.cc
)
target_link_libraries(tilefuse_passes PUBLIC tilefuse_ir PRIVATE TBB::tbb)
