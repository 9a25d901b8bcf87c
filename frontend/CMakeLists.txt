add_library(tilefuse_frontend OBJECT
  external_data.cc
  importer.cc
  node_view.cc
  onnx_model.cc
  random_keys.cc
  tensor_proto.cc
  operators/attention.cc
  operators/axes.cc
  operators/blocks.cc
  operators/control.cc
  operators/convolution.cc
  operators/custom.cc
  operators/einsum.cc
  operators/elementwise.cc
  operators/grids.cc
  operators/heads.cc
  operators/images.cc
  operators/indexing.cc
  operators/linear.cc
  operators/losses.cc
  operators/placement.cc
  operators/pooling.cc
  operators/quantized.cc
  operators/random.cc
  operators/recurrent.cc
  operators/reductions.cc
  operators/registry.cc
  operators/resize.cc
  operators/selection.cc
  operators/shapes.cc
  operators/signal.cc
  operators/spelling.cc
  operators/tilefuse.cc
  operators/vendors.cc
  operators/windows.cc
)
# ONNX::onnx already holds the messages; linking ONNX::onnx_proto too would register them twice.
target_link_libraries(tilefuse_frontend PUBLIC tilefuse_ir PRIVATE ONNX::onnx protobuf::libprotobuf)
target_compile_options(tilefuse_frontend PRIVATE ${TILEFUSE_PROTOBUF_OPTIONS})
