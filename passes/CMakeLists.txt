add_library(tilefuse_passes STATIC
  fold_constants.cc
  fuse_activations.cc
  fuse_all_reduce.cc
  fuse_attention.cc
  fuse_dequantize.cc
  fuse_elementwise.cc
  fuse_normalization.cc
  make_shard.cc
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
  sharding.cc
  simplify.cc
  sink_dequantize.cc
  split.cc
)
target_link_libraries(tilefuse_passes PUBLIC tilefuse_ir PRIVATE TBB::tbb)
